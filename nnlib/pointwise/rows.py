"""Checking, grouping, reading and writing rows by index, at a cost that ignores the rest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from cells.checks import Unmet
from nnlib.ops.checks import check_range
from nnlib.ops.indexing import bounded
from nnlib.ops.numerics import nan_where


def as_indices(name: str, indices: Any, height: int, exempt: int | None = None) -> Any:
    """Integers as a JAX array, whose contents are not read, or as a NumPy array in range."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices)):
        indices = indices if isinstance(indices, jax.Array) else jnp.asarray(indices)
    else:
        indices = np.asarray(indices, None if np.size(indices) else int)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise Unmet(f"{name} to be of an integer type", indices.dtype, TypeError)
    if isinstance(indices, np.ndarray):
        check_range(name, indices if exempt is None else indices[indices != exempt], height)
    return indices


class Groups(NamedTuple):
    indices: Int[Array, " distinct"]  # Increasing; unused places point past the last row.
    places: Int[Array, " k"]  # Where each given index is among those; past their end if it is bad.
    is_first: Bool[Array, " k"]  # True for one occurrence of each index.


def group(indices: Int[Array, " k"], height: int) -> Groups:
    """Find the equal indices, with one sort."""
    count = indices.shape[0]
    room = jax.core.min_dim(count, height)
    ordered, order = lax.sort_key_val(bounded(indices, height), jnp.arange(count), is_stable=False)
    starts = jnp.diff(ordered, prepend=-1) != 0
    places = jnp.where(ordered < height, jnp.cumsum(starts, dtype=int) - 1, room)
    distinct = (height + jnp.arange(room)).at[places].set(ordered, mode="drop")
    unsorted = (jnp.zeros_like(x).at[order].set(x, unique_indices=True) for x in (places, starts))
    return Groups(distinct, *unsorted)


def take_rows(table: Array, distinct: Int[Array, " k"]) -> Array:
    """The rows at a `Groups.indices`. An unused place gets the last row."""
    return table.at[distinct].get(mode="clip", indices_are_sorted=True, wrap_negative_indices=False)


def put_rows(table: Array, distinct: Int[Array, " k"], rows: Array) -> Array:
    """`table` with the rows at a `Groups.indices` replaced. An unused place writes nothing."""
    return table.at[distinct].set(
        rows.astype(table.dtype),
        mode="drop",
        indices_are_sorted=True,
        unique_indices=True,
        wrap_negative_indices=False,
    )


def keep_rows(keep: Array, rows: Array, *, else_nan: bool = False) -> Array:
    """`rows`, with 0 or NaN in those not kept. Integers, which have no NaN, always get 0."""
    keep = lax.expand_dims(keep, range(keep.ndim, rows.ndim))
    if else_nan and jnp.issubdtype(rows.dtype, jnp.inexact):
        return nan_where(~keep, rows)
    return jnp.where(keep, rows, jnp.zeros((), rows.dtype))
