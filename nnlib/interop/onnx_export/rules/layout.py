"""Primitives that make arrays, or move their entries to places that are known in advance."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from nnlib.interop.onnx_export.rules.node import Functions, Like, cast, node, shaped
from nnlib.interop.onnx_export.sizes import Shape

_BEFORE_THE_START = -(2**63)


def _reshape(x: Array, *, out: Like, dimensions: Sequence[int] | None = None, **_: object) -> Array:
    x = x if dimensions is None else lax.transpose(x, dimensions)
    return node("Reshape", x, out.shape, like=out, allowzero=1)


def _broadcast_in_dim(
    x: Array, *, broadcast_dimensions: Sequence[int], out: Like, **_: object
) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    if new := tuple(axis for axis in range(out.ndim) if axis not in sizes):
        shape = [sizes.get(axis, 1) for axis in range(out.ndim)]
        x = node("Unsqueeze", x, new, like=shaped(x, shape))
    return x if x.shape == out.shape else node("Expand", x, out.shape, like=out)


def slice_axis(x: Array, axis: int, start: int, size: int, stride: int = 1) -> Array:
    """Unlike `lax.slice`, this needs no proof that symbolic bounds are in range."""
    if (start, size, stride) == (0, x.shape[axis], 1):
        return x
    like = shaped(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return node("Slice", x, (start,), (start + size * stride,), (axis,), (stride,), like=like)


def _slice(
    x: Array, *, start_indices: Shape, strides: Shape | None, out: Like, **_: object
) -> Array:
    for axis, (start, size) in enumerate(zip(start_indices, out.shape, strict=True)):
        x = slice_axis(x, axis, start, size, strides[axis] if strides else 1)
    return x


def _split(x: Array, *, sizes: Shape, axis: int, **_: object) -> list[Array]:
    starts = itertools.accumulate(sizes, initial=0)
    return [slice_axis(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _unstack(x: Array, *, axis: int, **_: object) -> list[Array]:
    return [slice_axis(x, axis, index, 1).squeeze(axis) for index in range(x.shape[axis])]


def _rev(x: Array, *, dimensions: Sequence[int], out: Like) -> Array:
    back, ends = (-1,) * len(dimensions), (_BEFORE_THE_START,) * len(dimensions)
    return node("Slice", x, back, ends, tuple(dimensions), back, like=out) if dimensions else x


def _pad(x: Array, value: Array, *, padding_config: Sequence[Shape], out: Like) -> Array:
    def grow(x: Array, axis: int, low: int, high: int) -> Array:
        if (low, high) == (0, 0):
            return x
        shape = (*x.shape[:axis], low + x.shape[axis] + high, *x.shape[axis + 1 :])
        return node("Pad", x, (low, high), value, (axis,), like=shaped(x, shape))

    for axis, (low, high, interior) in enumerate(padding_config):
        if interior != 0:
            shape = (*x.shape[:axis], x.shape[axis] * (1 + interior), *x.shape[axis + 1 :])
            x = grow(jnp.expand_dims(x, axis + 1), axis + 1, 0, interior).reshape(shape)
        before = jax.core.max_dim(low, 0)
        x = grow(x, axis, before, jax.core.max_dim(high, 0))
        x = slice_axis(x, axis, before - low, out.shape[axis])
    return x


def _iota(*, dimension: int, out: Like, **_: object) -> Array:
    size = out.shape[dimension]
    bounds = [jnp.asarray(each).astype(jnp.int32) for each in (0, size, 1)]
    steps = node("Range", *bounds, like=shaped(bounds[0], (size,)))
    return lax.broadcast_in_dim(steps.astype(out.dtype), out.shape, (dimension,))


FUNCTIONS: Functions = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension, out: node("Concat", *xs, like=out, axis=dimension),
    "dim_as_value": lambda *, dim, out: cast(node("Squeeze", (dim,), like=out), out),
    "empty": lambda *, out, **_: jnp.zeros(out.shape, out.dtype),
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda x, *, dimensions, out: node("Squeeze", x, tuple(dimensions), like=out),
    "stack": lambda *xs, axis, **_: jnp.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
    "tile": lambda x, *, reps, out: node("Tile", x, tuple(reps), like=out),
    "transpose": lambda x, *, permutation, out: node("Transpose", x, like=out, perm=permutation),
    "unstack": _unstack,
}
