"""The decoder of Nematus and Marian: two GRU steps with attention between them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from cells.checks import Unmet, check_shape, describe, naming_errors
from cells.fused import gru_step
from cells.masking import zero_unless
from cells.precision import wide_dtype, with_operand_dtype
from nnlib.layers.attention import Attention, Source
from nnlib.layers.layer import Initializer, Layer, as_input, check_init, draw, uniform
from nnlib.layers.matrix_scan import Matrices, Times, matrix_scan, multiply
from nnlib.layers.padding import ArrayOrList, check_padding, live_steps
from nnlib.layers.sequences import as_batch


class Attended(NamedTuple):
    """A decoder's outputs: its new state, what it read in the memory, and where."""

    hidden: Float[Array, "*batch hidden"]
    context: Float[Array, "*batch memory"]
    weights: Float[Array, "*batch positions"]


class Transition(Layer):
    """The parameters of one `cells.gru_step`, with gates in the order r, z, n."""

    input: Float[Array, "input 3*hidden"]
    recurrent: Float[Array, "hidden 3*hidden"]
    bias: Float[Array, " 3*hidden"]


class ConditionalGRU(Layer):
    """A GRU that consults a memory at every step (Sennrich et al., 2017).

        proposal = gru_step(state, x @ first.input, state @ first.recurrent, first.bias)
        context, weights = attention(proposal, source)
        state = gru_step(
            proposal, context @ second.input, proposal @ second.recurrent, second.bias, final=True
        )

    >>> decoder = nn.ConditionalGRU.init(jax.random.key(0), 3, 4, 5)
    >>> source = decoder.prepare(jnp.ones((2, 7, 5)), lengths=[7, 2])
    >>> outputs, state = decoder(jnp.ones((2, 6, 3)), None, source)
    >>> outputs.hidden.shape, outputs.context.shape, outputs.weights.shape, state.shape
    ((2, 6, 4), (2, 6, 5), (2, 6, 7), (2, 4))
    """

    first: Transition
    attention: Attention
    second: Transition

    @classmethod
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        memory_size: int,
        *,
        kind: Literal["additive", "dot"] = "additive",
        attention_size: int | None = None,
        init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Draw the weights. By default, the GRUs' are uniform within ±1/√hidden_size.

        Args:
            kind: The attention's scores, as for `Attention`.
            attention_size: The width in which queries meet keys; by default `hidden_size`.
        """
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "memory_size": memory_size}
        check_init(dtype, **sizes)
        gates, default = 3 * hidden_size, uniform(hidden_size)

        def transition(key: PRNGKeyArray, width: int) -> Transition:
            keys = jax.random.split(key, 3)
            return Transition(
                input=draw(init or default, keys[0], (width, gates), dtype),
                recurrent=draw(init or default, keys[1], (hidden_size, gates), dtype),
                bias=draw(bias_init or default, keys[2], (gates,), dtype),
            )

        keys = jax.random.split(key, 3)
        return cls(
            first=transition(keys[0], input_size),
            attention=Attention.init(
                keys[1],
                hidden_size,
                memory_size,
                kind=kind,
                hidden_size=attention_size,
                init=init,
                bias_init=bias_init,
                dtype=dtype,
            ),
            second=transition(keys[2], memory_size),
        )

    @property
    def input_size(self) -> int:
        return self.first.input.shape[-2]

    @property
    def hidden_size(self) -> int:
        return self.first.recurrent.shape[-2]

    @property
    def memory_size(self) -> int:
        return self.attention.memory_size

    def initial_state(
        self, batch_size: int | Sequence[int] | None = None
    ) -> Float[Array, "*batch hidden"]:
        """Zeros, which is what a state of None means."""
        shape = *as_batch(batch_size), self.hidden_size
        return jnp.zeros(shape, wide_dtype(self.first.bias.dtype))

    def prepare(
        self,
        memory: Float[ArrayLike, "*batch positions memory"],
        lengths: ArrayOrList = None,
        *,
        mask: ArrayOrList = None,
    ) -> Source:
        """Do once what all steps share. `lengths [B]` or `mask [B, S]` marks live positions."""
        return self.attention.prepare(memory, lengths, mask=mask)

    @naming_errors
    def __call__(
        self,
        x: Float[ArrayLike, "*batch time input"],
        state: Float[ArrayLike, "*batch hidden"] | None,
        source: Source,
        *,
        lengths: ArrayOrList = None,
        mask: ArrayOrList = None,
    ) -> tuple[Attended, Float[Array, "*batch hidden"]]:
        """Run over `[B, T, D]`; return every step's outputs and the last state.

        Args:
            state: `[B, H]`, or None for zeros.
            source: What `prepare` made of the memory.
            lengths: `[B]`, in 0..T. Later steps of `x` keep the state and output zero.
            mask: `[B, T]`, nonzero at live steps of `x`, in place of `lengths`.
        """
        x, state = self._check(x, state, source, ["time"])
        padding = check_padding(x.shape[:-1], lengths, mask)
        return _run(_scan, self, x, state, source, *padding)

    @naming_errors
    def step(
        self,
        x: Float[ArrayLike, "*batch input"],
        state: Float[ArrayLike, "*batch hidden"] | None,
        source: Source,
        *,
        mask: ArrayOrList = None,
    ) -> tuple[Attended, Float[Array, "*batch hidden"]]:
        """One step of `[B, D]`. The arguments are a call's, with `mask` of shape `[B]`."""
        x, state = self._check(x, state, source, [])
        padding = check_padding(x.shape[:-1], None, mask)
        return _run(_one_step, self, x, state, source, *padding)

    def _check(self, x: Any, state: Any, source: Source, time: list[str]) -> tuple[Array, Any]:
        batch = self.attention.batch_of(source)
        x = as_input("x", x, self.input_size)
        needed = [*batch, *time, self.input_size]
        if x.ndim != len(needed) or x.shape[: len(batch)] != batch:
            shape = f"[{', '.join(map(str, needed))}]"
            raise Unmet(f"x of shape {shape} for memory {describe(source.values)}", describe(x))
        if state is not None:
            state = as_input("state", state, self.hidden_size)
            check_shape("state", state, (*batch, self.hidden_size))
        return x, state


@partial(jax.jit, static_argnums=0)
@jax.named_scope("ConditionalGRU")
def _run(
    over_time: Callable[..., tuple[Attended, Array]],
    layer: ConditionalGRU,
    x: Array,
    state: Array | None,
    source: Source,
    lengths: Array | None,
    mask: Array | None,
) -> tuple[Attended, Array]:
    x, live = live_steps(x, lengths, mask)
    live = None if live is None else live[..., None]
    arguments = layer, zero_unless(live, x), state, source, live
    outputs, state = with_operand_dtype(over_time, x.dtype, *arguments)
    return jax.tree.map(lambda y: y.astype(x.dtype), zero_unless(live, outputs)), state


def _scan(
    dtype: np.dtype,
    layer: ConditionalGRU,
    x: Array,
    state: Array | None,
    source: Source,
    live: Array | None,
) -> tuple[Attended, Array]:
    matrices, constants, state = _operands(dtype, layer, x, state, source)
    x, live = jax.tree.map(lambda a: jnp.moveaxis(a, -2, 0), (x, live))
    xw = multiply(x, jnp.asarray(layer.first.input, dtype))
    state, outputs = matrix_scan(_advance, matrices, constants, state, (xw, live))
    return jax.tree.map(lambda y: jnp.moveaxis(y, 0, -2), outputs), state


def _one_step(
    dtype: np.dtype,
    layer: ConditionalGRU,
    x: Array,
    state: Array | None,
    source: Source,
    live: Array | None,
) -> tuple[Attended, Array]:
    matrices, constants, state = _operands(dtype, layer, x, state, source)
    xw = multiply(x, jnp.asarray(layer.first.input, dtype))
    state, outputs = _advance(
        lambda left, name: multiply(left, matrices[name]), constants, state, (xw, live)
    )
    return outputs, state


def _operands(
    dtype: np.dtype, layer: ConditionalGRU, x: Array, state: Array | None, source: Source
) -> tuple[Matrices, PyTree, Array]:
    """What `_advance` multiplies by, what else it reads, and its state, in their working dtypes."""
    matrices = {
        "first.recurrent": layer.first.recurrent,
        "second.recurrent": layer.second.recurrent,
        "second.input": layer.second.input,
        "values": source.values,
    }
    if layer.attention.query_weight is not None:
        matrices["query"] = layer.attention.query_weight
    matrices = {name: jnp.asarray(each, dtype) for name, each in matrices.items()}
    if state is None:
        # Made from the memory, so that it is sharded like it.
        column = jnp.zeros_like(source.mask.any(axis=-1, keepdims=True), x.dtype)
        state = jnp.repeat(column, layer.hidden_size, axis=-1)
    wide = wide_dtype(x, state)
    biases = jnp.asarray(layer.first.bias, wide), jnp.asarray(layer.second.bias, wide)
    source = source._replace(keys=source.keys.astype(wide))
    return matrices, (layer.attention, source, *biases), state.astype(wide)


def _advance(
    times: Times, constants: PyTree, state: Array, inputs: PyTree
) -> tuple[Array, Attended]:
    attention, source, first_bias, second_bias = constants
    xw, live = inputs
    proposal = gru_step(state, xw, times(state, "first.recurrent"), first_bias, live)
    query = proposal if attention.query_weight is None else times(proposal, "query")
    weights = attention.weigh(query[..., None, :], source)[..., 0, :]
    context = times(weights, "values")
    cw, su = times(context, "second.input"), times(proposal, "second.recurrent")
    state = gru_step(proposal, cw, su, second_bias, live, final=True)
    return state, Attended(state, context, weights)
