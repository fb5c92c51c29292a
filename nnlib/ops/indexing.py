"""Gathers in which a bad index gives NaN: nothing wraps and nothing clamps."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Integer

from cells.checks import Unmet
from nnlib.ops.checks import check_broadcast

Index = Integer[Array, "..."] | int
Indices = Integer[Array, " k"] | list[int]
Set = Integer[Array, "*#batch k"] | Bool[Array, "*#batch n"] | list[int]


def bounded(index: Any, size: int) -> Array:
    """`index` with every entry that is outside 0..size-1 replaced by `size`."""
    index = jnp.asarray(index)
    index = index if index.dtype.itemsize >= 4 else index.astype(jnp.int32)
    return jnp.where((index >= 0) & (index < size), index, size).astype(int)


def positions(x: Array, axis: int) -> Array:
    """Each entry's position along `axis`, in a shape that broadcasts against `x`."""
    axis %= x.ndim
    return lax.broadcasted_iota(int, (x.shape[axis],) + (1,) * (x.ndim - 1 - axis), 0)


def with_rank(x: Array, rank: int) -> Array:
    """`x` with leading axes of size 1 added until it has at least `rank` axes."""
    return jnp.expand_dims(x, range(rank - x.ndim))


def take(x: Array, index: Any, axis: int) -> Array:
    """`x` with `axis` replaced by the axes of `index`."""
    index = bounded(index, x.shape[axis])
    return jnp.take(_gatherable(x, axis), index, axis, mode="fill")


def align_with(x: Array, value: Any, axis: int, name: str) -> Array:
    """`value` with `axis` inserted at size 1. It must broadcast against the other axes of `x`.

    `axis` is counted from the end.
    """
    others = x.shape[:axis] + x.shape[axis:][1:]
    check_broadcast(f"{name} and the other axes of x {x.shape}", np.shape(value), others)
    return jnp.expand_dims(with_rank(jnp.asarray(value), len(others)), axis)


def take_aligned(x: Array, index: Array, axis: int) -> Array:
    """The entries at an `index` that `align_with` has shaped. `axis` stays, with size 1."""
    index = bounded(index, x.shape[axis])
    return jnp.take_along_axis(
        with_rank(_gatherable(x, axis), index.ndim), index, axis, mode="fill"
    )


def _gatherable(x: Array, axis: int) -> Array:
    """JAX refuses to gather from an empty axis, where every index is a bad one."""
    return x if x.shape[axis] != 0 else jnp.sum(x, axis, keepdims=True) * jnp.nan


def as_mask(name: str, members: Any, size: int) -> tuple[Array, Array]:
    """A set as a mask `[..., size]`, and `[..., 1]` flags for the sets with no bad index."""
    members = jnp.asarray(members)
    if not members.shape[-1]:
        raise Unmet(f"{name} to be a non-empty set", f"shape {members.shape}")
    if members.dtype == bool:
        return members, jnp.ones(1, bool)
    members = bounded(members, size)
    mask = jnp.zeros((*members.shape[:-1], size), bool)
    batch = jnp.indices(members.shape, sparse=True)[:-1]
    return mask.at[*batch, members].set(True, mode="drop"), (members < size).all(-1, keepdims=True)
