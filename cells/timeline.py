"""Where time lies in a caller's arrays, so that they can be read and written without copies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells.job import Job, Result
from cells.masking import zero_unless


class Timeline(NamedTuple):
    """Time is `axis`, 0 or 1, of arrays with three axes. Methods count steps in running order."""

    axis: int = 0
    reverse: bool = False

    def read(self, tree: Any, t: Any) -> Any:
        return jax.tree.map(lambda x: self.read_columns(x, t, 0, x.shape[2]), tree)

    def read_columns(self, x: Array, t: Any, start: int, width: int) -> Array:
        """Part of step `t`. Slicing one read twice would stop XLA vectorising on a CPU."""
        return self._slice(x, t, 1, start, width).squeeze(self.axis)

    def read_span(self, x: Array, t: Any, steps: int) -> Array:
        return self._slice(x, t, steps, 0, x.shape[2])

    def write(self, tree: Any, t: Any, values: Any) -> Any:
        def store(x: Array, value: Array) -> Array:
            return self.write_span(x, t, jnp.expand_dims(value, self.axis))

        return jax.tree.map(store, tree, values)

    def write_span(self, x: Array, t: Any, span: Array) -> Array:
        corner = self._corner(x, t, span.shape[self.axis], 0)
        return lax.dynamic_update_slice(
            x, span.astype(x.dtype), corner, allow_negative_indices=False
        )

    def delay(self, x: Array, first: Array) -> Array:
        """`x` one step later, with `first` as its step 0."""
        first = jnp.expand_dims(first.astype(x.dtype), self.axis)
        start, stop = (1, None) if self.reverse else (0, -1)
        rest = lax.slice_in_dim(x, start, stop, axis=self.axis)
        return jnp.concatenate([rest, first] if self.reverse else [first, rest], self.axis)

    def blank(self, like: Array, steps: int, width: int, dtype: Any = None) -> Array:
        """Zeros for `steps` steps of the batch `like`, which `shard_map` types as it does that."""
        leading = (steps, len(like)) if self.axis == 0 else (len(like), steps)
        return jnp.zeros_like(like, dtype, (*leading, width))

    def as_run(self, x: Array) -> Array:
        """`x` with time first, and its steps in running order."""
        return x.swapaxes(0, self.axis)[:: -1 if self.reverse else 1]

    def in_running_order(self, run: Callable[[Job], Result], job: Job) -> Result:
        """For a `run` that wants time first and forwards, and `x` zero at dead steps."""
        order = slice(None, None, -1 if self.reverse else 1)
        job = job.map_steps(self.as_run)
        hs, state = run(job._replace(x=zero_unless(job.live, job.x)))
        return zero_unless(job.live, hs)[order].swapaxes(0, self.axis), state

    def _corner(self, x: Array, t: Any, steps: int, column: int) -> list[Array]:
        corner = [0, 0, column]
        corner[self.axis] = x.shape[self.axis] - steps - t if self.reverse else t
        return [jnp.int32(index) for index in corner]

    def _slice(self, x: Array, t: Any, steps: int, start: int, width: int) -> Array:
        sizes = [*x.shape[:2], width]
        sizes[self.axis] = steps
        corner = self._corner(x, t, steps, start)
        return lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
