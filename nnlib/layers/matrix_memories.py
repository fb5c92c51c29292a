"""Layers whose state is a matrix for each head, which linear attention writes and reads."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn.initializers import normal, zeros
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells.checks import Unmet, check_count, naming_errors
from cells.linear.scans import accumulate, before_each_step
from cells.masking import select, zero_unless
from cells.precision import for_platform, wide_dtype
from cells.transforms.sharding import vary_together
from nnlib.layers.layer import check_init, for_each_row, setting
from nnlib.layers.layer_norm import standardise, unit_rms
from nnlib.layers.linear import Linear
from nnlib.layers.linear_functions import linear_attention
from nnlib.layers.sequence_layer import SequenceLayer
from nnlib.layers.sequences import Flags, step_flags

EPS = 1e-6  # Under the root of each normalisation, as in the authors' code.
# The mLSTM divides by at least exp(-this), so that the square in its gradient stays in float32.
LARGEST_EXPONENT = 30.0


class _MatrixMemory(SequenceLayer):
    """Each of the heads has a K × K memory, where K = hidden_size / heads."""

    query: Linear
    key: Linear
    value: Linear
    output_gate: Linear
    gain: Float[Array, " H"]
    heads: int = setting()

    @naming_errors
    def __post_init__(self) -> None:
        check_count("heads", self.heads)

    @property
    def _matrix(self) -> Array:
        return self.query.weight

    @property
    def _head_size(self) -> int:
        return self.hidden_size // self.heads

    def _by_head(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.heads, self._head_size).astype(wide_dtype(x))

    def _gated(self, h: Array, gate: Callable[[Array], Array], x: Array) -> Array:
        h = lax.collapse(h, -2)
        return gate(self.output_gate(x).astype(h.dtype)) * for_each_row(self.gain, h) * h


def _check_sizes(dtype: DTypeLike, input_size: int, hidden_size: int, heads: int) -> None:
    check_init(dtype, input_size=input_size, hidden_size=hidden_size, heads=heads)
    if hidden_size % heads:
        raise Unmet("heads to divide hidden_size", f"{heads} and {hidden_size}")


class MLSTMState(NamedTuple):
    """The paper's `C` and `n` are `exp(m)` times these, and may be beyond any float's range."""

    c: Float[Array, "*B heads K K"]
    n: Float[Array, "*B heads K"]
    m: Float[Array, "*B heads"]


class MLSTM(_MatrixMemory):
    """xLSTM's matrix memory (Beck et al., 2024). The state is `(c, n, m)`. In each head:

        q, k, v = query(x) / sqrt(K), key(x), value(x)
        i, f = exp(input_gate(x)), sigmoid(forget_gate(x))
        C = f * C + i * k ⊗ v
        n = f * n + i * k
        h = q @ C / max(abs(q @ n), 1)
        y = sigmoid(output_gate(x)) * gain * layer_norm(h)

    >>> outputs, state = MLSTM.init(jax.random.key(0), 3, 8, heads=2)(jnp.ones((5, 3)))
    >>> outputs.shape, state.c.shape
    ((5, 8), (2, 4, 4))
    """

    input_gate: Linear
    forget_gate: Linear

    @classmethod
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        *,
        heads: int = 1,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """The gates start out ignoring `x`, and the heads' forget biases run from 3 to 6.

        Args:
            heads: Each has a K × K memory, where K is `hidden_size / heads`.
        """
        _check_sizes(dtype, input_size, hidden_size, heads)
        *keys, gate_key = jax.random.split(key, 5)
        small = normal(math.sqrt(2 / (5 * input_size)))
        query, key_, value, output_gate = (
            Linear.init(each, input_size, hidden_size, init=small, bias_init=zeros, dtype=dtype)
            for each in keys
        )
        input_gate, forget_gate = (
            Linear.init(gate_key, input_size, heads, init=zeros, bias_init=bias, dtype=dtype)
            for bias in (normal(0.1), lambda *_: jnp.linspace(3, 6, heads))
        )
        return cls(
            query=query,
            key=key_,
            value=value,
            output_gate=output_gate,
            input_gate=input_gate,
            forget_gate=forget_gate,
            gain=jnp.ones(hidden_size, dtype),
            heads=heads,
        )

    def _zero_state(self, dtype: DTypeLike) -> MLSTMState:
        shape = self.heads, self._head_size, self._head_size
        return MLSTMState(*(jnp.zeros(shape[:rank], dtype) for rank in (3, 2, 1)))

    def _run(
        self, x: Array, state: MLSTMState, live: Flags, reset: Flags
    ) -> tuple[Array, MLSTMState]:
        q, k, v = (self._by_head(linear(x)) for linear in (self.query, self.key, self.value))
        wide = x.astype(q.dtype)
        log_i, log_f = self.input_gate(wide), jax.nn.log_sigmoid(self.forget_gate(wide))
        h, state = mlstm(q, k, v, log_i, log_f, state, live, reset)
        return self._gated(standardise(h, EPS), jax.nn.sigmoid, x), state


def mlstm(
    q: Float[Array, "B T heads K"],
    k: Float[Array, "B T heads K"],
    v: Float[Array, "B T heads K"],
    log_i: Float[Array, "B T heads"],
    log_f: Float[Array, "B T heads"],
    state: MLSTMState,
    live: Flags,
    reset: Flags,
) -> tuple[Array, MLSTMState]:
    """`h` as linear attention. `n` is one more column of the memory, whose values are all 1."""
    if q.shape[1] == 0:
        return v, state
    is_live, carries = step_flags(live, reset, 3)
    first = state.m.astype(q.dtype)
    m = _stabiliser(first, log_i, log_f, is_live, carries)
    log_decay = log_f + zero_unless(carries, before_each_step(first, m) - m)
    written = jnp.exp(zero_unless(is_live, log_i - m))[..., None]
    y, memory = linear_attention(
        q,
        k,
        written * jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1),
        jnp.concatenate([state.c, state.n[..., None]], -1),
        log_decay=log_decay,
        mask=live,
        reset=reset,
    )
    # Scaling the bound up saves a pass over `q` to scale that down.
    one = math.sqrt(q.shape[-1]) * jnp.exp(-jnp.minimum(m, LARGEST_EXPONENT))[..., None]
    h = y[..., :-1] / jnp.maximum(jnp.abs(y[..., -1:]), one)
    return h, MLSTMState(memory[..., :-1], memory[..., -1], m[:, -1].astype(state.m.dtype))


def _stabiliser(
    first: Array, log_i: Array, log_f: Array, live: Array | None, carries: Array | None
) -> Array:
    """`m = max(log_f + m, log_i, 0)`. Any `m` gives the same `h`, and this one no overflow."""
    Step = tuple[Array, Array, Array | None]

    def apply(m: Array, step: Step) -> Array:
        shift, least, carries = step
        return select(carries, jnp.maximum(zero_unless(carries, m) + shift, least), least)

    def compose(earlier: Step, later: Step) -> Step:
        carries = jax.tree.map(jnp.logical_and, earlier[2], later[2])
        return earlier[0] + later[0], apply(earlier[1], later), carries

    steps = zero_unless(live, log_f), select(live, jnp.maximum(log_i, 0), -jnp.inf), carries
    return for_platform(
        lambda platform, *given: accumulate(platform, apply, compose, *given),
        *vary_together((first, steps)),
    )


class GatedDeltaNet(_MatrixMemory):
    """The gated delta rule (Yang et al., 2025). The state is `S`, `[B, heads, K, K]`. In each head:

        q, k, v = unit(silu(query(x))) / sqrt(K), unit(silu(key(x))), silu(value(x))
        S = exp(-exp(log_rate) * softplus(step_size(x))) * S
        S += k ⊗ sigmoid(beta(x)) * (v - k @ S)
        y = silu(output_gate(x)) * gain * rms_norm(q @ S)

    The short convolutions and the output projection of the paper's block are not part of it.

    >>> outputs, state = GatedDeltaNet.init(jax.random.key(0), 3, 8, heads=2)(jnp.ones((5, 3)))
    >>> outputs.shape, state.shape
    ((5, 8), (2, 4, 4))
    """

    beta: Linear
    step_size: Linear
    log_rate: Float[Array, " heads"]
    negative_eigenvalues: bool = setting(default=False)

    @classmethod
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        *,
        heads: int = 1,
        negative_eigenvalues: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """As in Mamba-2, rates are uniform in 1..16, and step sizes log-uniform in 0.001..0.1.

        Args:
            heads: Each has a K × K memory, where K is `hidden_size / heads`.
            negative_eigenvalues: Double `beta`, so that a step can flip a sign in the memory, as
                tracking parity needs (Grazzi et al., 2025).
        """
        _check_sizes(dtype, input_size, hidden_size, heads)
        *keys, step_key, rate_key = jax.random.split(key, 7)
        query, key_, value, output_gate, beta = (
            Linear.init(each, input_size, size, bias_init=zeros, dtype=dtype)
            for each, size in zip(keys, [hidden_size] * 4 + [heads], strict=True)
        )

        def before_softplus(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            return jnp.log(jnp.expm1(10 ** jax.random.uniform(key, shape, dtype, -3, -1)))

        rates = jax.random.uniform(rate_key, (heads,), wide_dtype(dtype), 1, 16)
        return cls(
            query=query,
            key=key_,
            value=value,
            output_gate=output_gate,
            beta=beta,
            step_size=Linear.init(
                step_key, input_size, heads, bias_init=before_softplus, dtype=dtype
            ),
            log_rate=jnp.log(rates).astype(dtype),
            gain=jnp.ones(hidden_size, dtype),
            heads=heads,
            negative_eigenvalues=negative_eigenvalues,
        )

    def _zero_state(self, dtype: DTypeLike) -> Array:
        return jnp.zeros((self.heads, self._head_size, self._head_size), dtype)

    def _run(self, x: Array, state: Array, live: Flags, reset: Flags) -> tuple[Array, Array]:
        linears, wide = (self.query, self.key, self.value), x.astype(wide_dtype(x))
        q, k, v = (jax.nn.silu(self._by_head(linear(x))) for linear in linears)
        q, k = (a * lax.rsqrt(jnp.sum(a * a, -1, keepdims=True) + EPS) for a in (q, k))
        rate = jnp.exp(for_each_row(self.log_rate, wide))
        h, state = linear_attention(
            q / math.sqrt(self._head_size),
            k,
            v,
            state,
            log_decay=-rate * jax.nn.softplus(self.step_size(wide)),
            beta=jax.nn.sigmoid(self.beta(wide)) * (2 if self.negative_eigenvalues else 1),
            mask=live,
            reset=reset,
        )
        return self._gated(unit_rms(h, EPS), jax.nn.silu, x), state
