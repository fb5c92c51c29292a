"""Where time lies in a caller's arrays, so that they can be read and written without copies."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

Tree = TypeVar("Tree")
Index = Array | int


class Timeline(NamedTuple):
    """Time is `axis`, 0 or 1, of arrays with three axes. Methods count steps in running order."""

    axis: int = 0
    reverse: bool = False

    @property
    def batch_axis(self) -> int:
        return 1 - self.axis

    def read(self, tree: Tree, t: Index) -> Tree:
        return jax.tree.map(lambda x: self.read_columns(x, t, 0, x.shape[2]), tree)

    def read_columns(self, x: Array, t: Index, start: int, width: int) -> Array:
        """Part of step `t`. Slicing one read twice would stop XLA vectorising on a CPU."""
        return self._slice(x, t, 1, start, width).squeeze(self.axis)

    def read_span(self, x: Array, t: Index, steps: int) -> Array:
        return self._slice(x, t, steps, 0, x.shape[2])

    def write(self, tree: Tree, t: Index, values: Tree, column: int = 0) -> Tree:
        def store(x: Array, value: Array) -> Array:
            return self.write_span(x, t, jnp.expand_dims(value, self.axis), column)

        return jax.tree.map(store, tree, values)

    def write_span(self, x: Array, t: Index, span: Array, column: int = 0) -> Array:
        corner = self.corner(x, t, span.shape[self.axis], column)
        return lax.dynamic_update_slice(
            x, span.astype(x.dtype), corner, allow_negative_indices=False
        )

    def zeros(self, like: Array, steps: int, width: int, dtype: DTypeLike | None = None) -> Array:
        """Zeros for the batch of `like`, which vary over its mesh axes, as `shard_map` requires."""
        leading = (steps, like.shape[0]) if self.axis == 0 else (like.shape[0], steps)
        return jnp.zeros_like(like, dtype, (*leading, width))

    def to_running_order(self, x: Array) -> Array:
        """`x` with time first, and its steps in the order that they run."""
        x = x.swapaxes(0, self.axis)
        return jnp.flip(x, 0) if self.reverse else x

    def from_running_order(self, x: Array) -> Array:
        return (jnp.flip(x, 0) if self.reverse else x).swapaxes(0, self.axis)

    def corner(self, x: Array, t: Index, steps: int, column: int) -> list[Array]:
        """The index in `x` at which the `steps` steps from `t` on begin."""
        corner: list[Index] = [0, 0, column]
        corner[self.axis] = x.shape[self.axis] - steps - t if self.reverse else t
        return [jnp.int32(index) for index in corner]

    def _slice(self, x: Array, t: Index, steps: int, start: int, width: int) -> Array:
        sizes = [*x.shape[:2], width]
        sizes[self.axis] = steps
        corner = self.corner(x, t, steps, start)
        return lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
