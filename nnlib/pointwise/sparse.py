"""The structured tensors that are zero outside a few places."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cells.checks import naming_errors
from nnlib.ops.checks import as_tuple
from nnlib.ops.indexing import bounded
from nnlib.pointwise.rows import as_indices, group, keep_rows
from nnlib.pointwise.structured import Sparse, as_entries


@dataclass(frozen=True, eq=False)
class OneHot(Sparse):
    """Zeros of `shape`, with `.at[index].set(value)`. `index` is an integer, or a tuple of them.

    >>> print(nn.OneHot((4,), 2, 5.0).dense())
    [0. 0. 5. 0.]
    """

    shape: tuple[int, ...]
    index: Any
    value: Any

    @naming_errors
    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.path) > self.ndim or any(np.shape(index) != () for index in self.path):
            raise ValueError(
                f"OneHot needs at most one scalar index for each axis of {self.shape}, "
                f"but got {self.index}."
            )
        for index, size in zip(self.path, self.shape, strict=False):
            as_indices("index", index, size)
        self._set(value=as_entries(self.value))
        given, room = np.shape(self.value), self.shape[len(self.path) :]
        pairs = zip(reversed(given), reversed(room), strict=False)
        if len(given) > len(room) or any(size not in (1, needed) for size, needed in pairs):
            raise ValueError(f"OneHot needs a value that broadcasts to {room}, but got {given}.")

    @property
    def path(self) -> tuple[Any, ...]:
        """`index` as a tuple."""
        return as_tuple(self.index)

    @property
    def entries(self) -> Any:
        return self.value

    def dense(self) -> Array:
        """The array that it stands for."""
        if not self.size:
            return jnp.zeros_like(self.value, shape=self.shape)
        found = [
            bounded(index, size) < size for index, size in zip(self.path, self.shape, strict=False)
        ]
        value = keep_rows(jnp.all(jnp.array(found)), jnp.asarray(self.value), else_nan=True)
        zeros = jnp.zeros_like(self.value, shape=self.shape)
        return zeros.at[self.path].set(value, mode="clip", wrap_negative_indices=False)

    def _has_places_of(self, other: object) -> bool:
        return (
            isinstance(other, OneHot)
            and len(self.path) == len(other.path)
            and all(map(_known_equal, self.path, other.path))
        )

    def _values(self) -> Any:
        return self.value

    def _with_values(self, values: Array) -> "OneHot":
        return replace(self, value=values)


@dataclass(frozen=True, eq=False)
class Scatter(Sparse):
    """Zeros of `shape`, with `rows[i]` added to row `indices[i]`. Repeated indices add up.

    `rows` is `[*indices.shape, *shape[1:]]`. An index outside `0..shape[0]-1` is an `IndexError`,
    or in a JAX array makes the nearest row NaN.

    `distinct` marks the form that `merged` gives: a vector of increasing indices, whose unused
    places at the end point past the last row and hold zeros.

    >>> print(nn.Scatter((4,), [3, 0, 3], [1.0, 5.0, 2.0]).dense())
    [5. 0. 0. 3.]
    """

    shape: tuple[int, ...]
    indices: Any
    rows: Any
    distinct: bool = field(default=False, kw_only=True)

    @naming_errors
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shape:
            raise ValueError("Scatter needs a shape with at least one axis, but got ().")
        if not self.distinct:
            self._set(indices=as_indices("indices", self.indices, self.shape[0]))
        self._set(rows=jnp.asarray(self.rows))
        needed = (*self.indices.shape, *self.shape[1:])
        if self.rows.shape != needed:
            raise ValueError(
                f"Scatter of shape {self.shape} with indices of shape {self.indices.shape} "
                f"needs rows of shape {needed}, but got {self.rows.shape}."
            )

    @property
    def entries(self) -> Array:
        return self.rows

    def dense(self) -> Array:
        """The array that it stands for."""
        indices, rows = (self.indices, self.rows) if self.distinct else self._flattened()
        return jnp.zeros_like(rows, shape=self.shape).at[indices].add(rows, mode="drop")

    def merged(self) -> "Scatter":
        """The same tensor with each index once, and its rows summed."""
        return self if self.distinct else merge_rows(self.shape, *self._flattened())

    def with_rows(self, rows: Array) -> "Scatter":
        """A tensor with the same indices, in which `rows` take the place of `merged().rows`."""
        if self.distinct:
            return replace(self, rows=keep_rows(self.indices < self.shape[0], rows))
        groups = group(self._flattened()[0], self.shape[0])
        spread = keep_rows(groups.is_first, rows[groups.places])
        return replace(self, rows=spread.reshape(self.rows.shape))

    def _has_places_of(self, other: object) -> bool:
        return isinstance(other, Scatter) and _known_equal(self.indices, other.indices)

    def _values(self) -> Array:
        return self.merged().rows

    def _with_values(self, values: Array) -> "Scatter":
        return self.with_rows(values)

    def _flattened(self) -> tuple[Array, Array]:
        """A vector of indices in range, and their rows. A bad index makes the nearest row NaN."""
        indices = jnp.ravel(self.indices).astype(int)
        rows = self.rows.reshape(indices.size, *self.shape[1:])
        rows = keep_rows(bounded(indices, self.shape[0]) < self.shape[0], rows, else_nan=True)
        return jnp.clip(indices, 0, self.shape[0] - 1), rows


def merge_rows(shape: tuple[int, ...], indices: Int[Array, " k"], rows: Array) -> Scatter:
    """A distinct `Scatter` of the rows, less those whose index is out of range."""
    groups = group(indices, shape[0])
    totals = jnp.zeros_like(rows, shape=(groups.indices.shape[0], *shape[1:]))
    totals = totals.at[groups.places].add(rows, mode="drop")
    return Scatter(shape, groups.indices, totals, distinct=True)


def _known_equal(a: Any, b: Any) -> bool:
    """The contents of JAX arrays are never read."""
    on_host = not isinstance(a, jax.Array) and not isinstance(b, jax.Array)
    return a is b or (on_host and np.array_equal(a, b))
