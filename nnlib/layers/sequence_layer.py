"""The calls of a recurrent layer that is built on a linear recurrence, and is not a `Cell`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PyTree

from cells.checks import Unmet, describe, naming_errors
from cells.masking import zero_unless
from cells.precision import wide_dtype
from nnlib.layers.layer import Layer, as_input, check_single
from nnlib.layers.padding import ArrayOrList
from nnlib.layers.sequences import Flags, Padding, as_batch, as_padding, as_state, over_rows


class SequenceLayer(Layer):
    """One layer that runs forwards. A subclass gives the three private members below."""

    @property
    def _matrix(self) -> Float[Array, "input hidden"]:
        """A weight that has the layer's sizes and dtype."""
        raise NotImplementedError

    def _zero_state(self, dtype: DTypeLike) -> PyTree:
        """For one sequence."""
        raise NotImplementedError

    def _run(self, x: Array, state: PyTree, live: Flags, reset: Flags) -> tuple[Array, PyTree]:
        """On `[B, T, D]`, which is zero at dead steps. The outputs there do not matter."""
        raise NotImplementedError

    @property
    def input_size(self) -> int:
        return self._matrix.shape[-2]

    @property
    def hidden_size(self) -> int:
        return self._matrix.shape[-1]

    output_size = hidden_size

    @naming_errors
    def __call__(
        self,
        x: Float[ArrayLike, "*B T D"],
        state: Any = None,
        *,
        lengths: ArrayOrList = None,
        mask: ArrayOrList = None,
        reset: ArrayOrList = None,
    ) -> tuple[Float[Array, "*B T H"], Any]:
        """Run over `[B, T, D]`, where B is any number of axes; return outputs and the last state.

        Args:
            state: Where to start, as `initial_state` or an earlier call returns it. Without B,
                all sequences share it.
            lengths: `[B]`, in 0..T. Later steps are dead: they keep the state and output zero.
            mask: `[B, T]`, nonzero at live steps, in place of `lengths`. It may have holes.
            reset: `[B, T]`, nonzero at the first step of each separate sequence in a row.
        """
        x = self._as_input(x)
        if x.ndim < 2:
            raise Unmet("x of shape [..., T, D]", describe(x))
        return _call(self, x, state, as_padding(x.shape[:-1], lengths, mask, reset))

    @naming_errors
    def step(
        self,
        x: Float[ArrayLike, "*B D"],
        state: Any = None,
        *,
        mask: ArrayOrList = None,
        reset: ArrayOrList = None,
    ) -> tuple[Float[Array, "*B H"], Any]:
        """One step of `[B, D]`, with `mask` and `reset` of shape `[B]`. B is any number of axes."""
        x = self._as_input(x)
        return _step(self, x, state, as_padding(x.shape[:-1], None, mask, reset))

    def initial_state(self, batch_size: int | Sequence[int] | None = None) -> Any:
        """The state that sequences start from; None drops the batch axis."""
        zeros = self._zero_state(wide_dtype(self._matrix.dtype))
        return as_state(None, zeros, as_batch(batch_size))

    def _as_input(self, x: Any) -> Array:
        check_single(self._matrix, 2)
        return as_input("x", x, self.input_size)

    def _summary(self) -> list[str]:
        fields = self.__dataclass_fields__.values()
        settings = [
            f"{field.name}={getattr(self, field.name)}"
            for field in fields
            if field.metadata.get("static") and getattr(self, field.name) != field.default
        ]
        if getattr(self._matrix, "ndim", 0) < 2:
            return settings  # A tree of the layer's structure, such as one of shardings.
        return [f"{self.input_size} → {self.hidden_size}", *settings, str(self._matrix.dtype)]


@jax.jit
def _call(layer: SequenceLayer, x: Array, state: PyTree, padding: Padding) -> tuple[Array, PyTree]:
    def run(x: Array, state: PyTree, live: Flags, reset: Flags, _: None) -> tuple[Array, PyTree]:
        flags = None if live is None else live[..., None]
        outputs, state = layer._run(zero_unless(flags, x), state, live, reset)
        return zero_unless(flags, outputs).astype(x.dtype), state

    state = as_state(state, layer._zero_state(wide_dtype(x)), x.shape[:-2])
    with jax.named_scope(type(layer).__name__):
        return over_rows(run, x.shape[:-2], x, state, padding)


@jax.jit
def _step(layer: SequenceLayer, x: Array, state: PyTree, padding: Padding) -> tuple[Array, PyTree]:
    padding = jax.tree.map(lambda flags: flags[..., None], padding)
    outputs, state = _call(layer, x[..., None, :], state, padding)
    return outputs.squeeze(-2), state
