"""Gathers and scatters. JAX clamps or drops a bad index, where ONNX would wrap it or fail."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr
from jaxtyping import Array

from nnlib.interop.onnx_export.converter import Unsupported
from nnlib.interop.onnx_export.rules.layout import slice_axis
from nnlib.interop.onnx_export.rules.node import Functions, Like, is_floating, node, shaped, where
from nnlib.interop.onnx_export.sizes import Shape

Mode = lax.GatherScatterMode
Numbers = lax.GatherDimensionNumbers | lax.ScatterDimensionNumbers


class _Windows:
    """The entries that a gather reads or a scatter writes, as positions along one axis.

    The operand's indexed axes are merged into that one: `[*before, merged, *after]`. What is at
    the `positions` then has the `shape` `[*before, *batch, *window, *after]`, where `batch` is the
    shape of the indices, and `window` has an axis for each of those merged. Less its `dropped`
    axes, and transposed by `permutation`, that is a gather's result or a scatter's updates.
    """

    def __init__(self, x: Array, indices: Array, numbers: Numbers, sizes: Shape) -> None:
        # Gathers and scatters have other names for the same five fields.
        window_axes, collapsed, indexed, mapped, mapped_to = numbers
        if not x.ndim:
            raise Unsupported("of a scalar")
        axes, batch = range(x.ndim), indices.shape[:-1]
        merged = [a for a in axes if a in (*indexed, *mapped) or sizes[a] != x.shape[a]] or [0]
        before = list(range(merged[0]))
        after = [axis for axis in axes if axis not in before + merged]
        self.axis, self.order = len(before), before + merged + after
        leading, trailing = [x.shape[a] for a in before], [x.shape[a] for a in after]
        self.operand_shape = *leading, math.prod(x.shape[axis] for axis in merged), *trailing

        grid = *batch, *(sizes[axis] for axis in merged)
        indices, terms, self.inside = _signed(indices), [], jnp.ones(batch, bool)
        for k, axis in enumerate(merged):
            stride = math.prod(x.shape[later] for later in merged[k + 1 :])
            if axis in indexed:
                given = slice_axis(indices, len(batch), indexed.index(axis), 1).squeeze(-1)
                start = jnp.clip(given, 0, jnp.asarray(x.shape[axis] - sizes[axis]))
                self.inside &= start == given
                terms.append((lax.expand_dims(start, range(len(batch), len(grid))), stride))
            if axis in mapped or sizes[axis] != 1:
                along = mapped_to[mapped.index(axis)] if axis in mapped else len(batch) + k
                terms.append((lax.broadcasted_iota(indices.dtype, grid, along), stride))
        start = jnp.zeros(grid, indices.dtype)
        self.positions = sum((term if n == 1 else term * n for term, n in terms), start)
        self.shape = *leading, *grid, *trailing
        self.inside = lax.broadcast_in_dim(self.inside, grid, range(len(batch)))

        # An axis of the operand goes by its number, and one of the batch by a negative one.
        batch_labels = range(-len(batch), 0)
        labels = [*before, *batch_labels, *merged, *after]
        self.dropped = sorted(labels.index(axis) for axis in (*collapsed, *mapped))
        kept = [label for label in labels if label not in (*collapsed, *mapped)]
        of_window, of_batch = iter(sorted(a for a in kept if a >= 0)), iter(batch_labels)
        self.permutation = [
            kept.index(next(of_window if axis in window_axes else of_batch))
            for axis in range(len(kept))
        ]


def _signed(indices: Array) -> Array:
    """Indices of a type that ONNX takes."""
    if indices.dtype.kind == "u" and indices.dtype.itemsize >= 4:
        indices = jnp.minimum(indices, jnp.iinfo(jnp.int32).max)
    return indices if indices.dtype == jnp.int64 else indices.astype(jnp.int32)


def _inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: Numbers,
    slice_sizes: Shape,
    mode: Mode,
    fill_value: float,
    **_: object,
) -> Array:
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise Unsupported(f"with {mode}")
    at = _Windows(x, indices, dimension_numbers, slice_sizes)
    x = x.transpose(at.order).reshape(at.operand_shape)
    result = node("Gather", x, at.positions, like=shaped(x, at.shape), axis=at.axis)
    if mode == Mode.FILL_OR_DROP:
        inside = lax.expand_dims(at.inside, range(at.inside.ndim, result.ndim - at.axis))
        result = where(inside, result, jnp.asarray(fill_value, x.dtype))
    return result.squeeze(at.dropped).transpose(at.permutation)


def _scatter(
    reduction: str,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: Mode,
    update_jaxpr: Jaxpr | None,
    **_: object,
) -> Array:
    if reduction == "none" and update_jaxpr is not None:
        raise Unsupported("that applies a function")
    single = *dimension_numbers.inserted_window_dims, *dimension_numbers.operand_batching_dims
    spans = (updates.shape[axis] for axis in dimension_numbers.update_window_dims)
    sizes = [1 if axis in single else next(spans) for axis in range(x.ndim)]
    at = _Windows(x, indices, dimension_numbers, sizes)
    axis, count = at.axis, at.operand_shape[at.axis]

    # What is dropped goes to one more place at the end.
    positions = (
        at.positions if mode == Mode.CLIP else where(at.inside, at.positions, jnp.asarray(count))
    )
    ordered = x.transpose(at.order)
    padding = [(0, int(each == axis)) for each in range(len(at.operand_shape))]
    target = jnp.pad(ordered.reshape(at.operand_shape), padding)
    shape = *target.shape[:axis], positions.size, *target.shape[axis + 1 :]
    updates = updates.transpose(_inverse(at.permutation)).reshape(shape)
    positions = lax.broadcast_in_dim(positions.ravel(), shape, (axis,))

    write = partial(node, "ScatterElements", like=target, axis=axis)
    result = write(target, positions, updates, reduction=reduction)
    if reduction in ("max", "min") and is_floating(x):  # These would skip NaN.
        nans = where(updates != updates, updates, 0)
        result = write(where(target != target, target, result), positions, nans, reduction="add")
    return slice_axis(result, axis, 0, count).reshape(ordered.shape).transpose(_inverse(at.order))


def _starts(x: Array, starts: Sequence[Array], sizes: Shape) -> tuple[tuple[int, ...], Array]:
    """The axes that a window does not cover whole, and where it starts on those."""
    axes = tuple(axis for axis in range(x.ndim) if sizes[axis] != x.shape[axis])
    return axes, jnp.stack([starts[axis] for axis in axes])


def _dynamic_slice(x: Array, *starts: Array, out: Like, **_: object) -> Array:
    if out.shape == x.shape:
        return x
    axes, index = _starts(x, starts, out.shape)
    numbers = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), axes)
    return lax.gather(x, index, numbers, out.shape, mode=Mode.CLIP)


def _dynamic_update_slice(x: Array, update: Array, *starts: Array, **_: object) -> Array:
    if update.shape == x.shape:
        return update
    axes, index = _starts(x, starts, update.shape)
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), axes)
    return lax.scatter(x, index, update, numbers, mode=Mode.CLIP)


FUNCTIONS: Functions = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": partial(_scatter, "none"),
    **{f"scatter-{name}": partial(_scatter, name) for name in ("add", "mul", "max", "min")},
    "scatter-sub": lambda x, at, updates, **params: _scatter("add", x, at, -updates, **params),
}
