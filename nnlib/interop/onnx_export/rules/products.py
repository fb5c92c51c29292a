"""Matrix products, convolutions and pooling."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from nnlib.interop.onnx_export.converter import Unsupported
from nnlib.interop.onnx_export.rules.layout import slice_axis
from nnlib.interop.onnx_export.rules.node import Functions, Like, is_floating, node, shaped
from nnlib.interop.onnx_export.sizes import Shape


def _dot_general(
    a: Array, b: Array, *, dimension_numbers: lax.DotDimensionNumbers, out: Like, **_: object
) -> Array:
    def grouped(x: Array, batch: Sequence[int], summed: Sequence[int], is_left: bool) -> Array:
        others = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        rows, columns = (others, summed) if is_left else (summed, others)
        groups = [*([axis] for axis in batch), rows, columns]
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.astype(out.dtype).transpose(*batch, *rows, *columns).reshape(shape)

    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    a, b = grouped(a, batch_a, summed_a, True), grouped(b, batch_b, summed_b, False)
    return node("MatMul", a, b, like=shaped(out, (*a.shape[:-1], b.shape[-1]))).reshape(out.shape)


def _spread(x: Array, value: float, padding: Sequence[Shape], dilation: Shape) -> Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), config)


def _convolve(
    x: Array,
    kernel: Array,
    *,
    window_strides: Shape,
    padding: Sequence[Shape],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    out: Like,
    **_: object,
) -> Array:
    if batch_group_count != 1:
        raise Unsupported("with batch groups")
    x_order, kernel_order, out_order = dimension_numbers
    x = _spread(x.transpose(x_order), 0, [(0, 0), (0, 0), *padding], (1, 1, *lhs_dilation))
    result = node(
        "Conv",
        x.astype(out.dtype),
        kernel.transpose(kernel_order).astype(out.dtype),
        like=shaped(out, [out.shape[axis] for axis in out_order]),
        strides=window_strides,
        dilations=rhs_dilation,
        group=feature_group_count,
    )
    return jnp.moveaxis(result, range(out.ndim), out_order)


def _pool(
    combine: Callable[[Array, Array], Array],
    x: Array,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[Shape],
    base_dilation: Shape,
    window_dilation: Shape,
    out: Like,
) -> Array:
    """Combines shifted slices, axis by axis. ONNX's own pooling takes only some layouts."""
    if any(map(jax.export.is_symbolic_dim, window_dimensions)):
        raise Unsupported("with a window of a free size")
    integers = None if is_floating(x) else jnp.iinfo(x.dtype)
    least, most = (integers.min, integers.max) if integers else (-jnp.inf, jnp.inf)
    neutral = least if combine is lax.max else most if combine is lax.min else 0
    x = _spread(x, neutral, padding, base_dilation)
    for axis, (size, stride) in enumerate(zip(out.shape, window_strides, strict=True)):
        starts = (k * window_dilation[axis] for k in range(window_dimensions[axis]))
        x = functools.reduce(combine, [slice_axis(x, axis, each, size, stride) for each in starts])
    return x


FUNCTIONS: Functions = {
    "conv_general_dilated": _convolve,
    "dot_general": _dot_general,
    "reduce_window_max": functools.partial(_pool, lax.max),
    "reduce_window_min": functools.partial(_pool, lax.min),
    "reduce_window_sum": functools.partial(_pool, lax.add),
}
