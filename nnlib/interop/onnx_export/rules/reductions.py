"""Reductions, running totals and sorting. ONNX does not say what NaN does in a comparison."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array

from nnlib.interop.onnx_export.converter import Unsupported
from nnlib.interop.onnx_export.rules.node import (
    Functions,
    Like,
    as_number,
    cast,
    is_floating,
    node,
    nodes,
    shaped,
    where,
)


def _reduce(operator: str, x: Array, *, axes: Sequence[int], out: Like, **_: object) -> Array:
    if not axes:
        return x
    result = node(operator, as_number(x), tuple(axes), like=out, keepdims=0)
    if operator in ("ReduceMax", "ReduceMin") and is_floating(x):
        return where(has_nan(x, axes), jnp.nan, result)
    return cast(result, out) if x.dtype == bool else result


def has_nan(x: Array, axes: int | Sequence[int]) -> Array:
    """Magnitudes cannot cancel, so their sum is NaN only if one of them is."""
    return jnp.isnan(jnp.abs(x).sum(axes))


def _any(x: Array, *, axes: Sequence[int], **_: object) -> Array:
    if x.dtype != bool:
        raise Unsupported("of integers")
    return x.sum(axes, jnp.int32) > 0


def _arg(operator: str, x: Array, *, axes: Sequence[int], out: Like, **_: object) -> Array:
    (axis,) = axes
    index = cast(node(operator, as_number(x), like=out, axis=axis, keepdims=0), out)
    if not is_floating(x):
        return index
    return where(has_nan(x, axis), lax.argmax(jnp.isnan(x), axis, out.dtype), index)


def _cumsum(x: Array, *, axis: int, reverse: bool, out: Like) -> Array:
    return node("CumSum", x, jnp.int32(axis), like=out, reverse=int(reverse))


def _accumulate(
    combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool, out: Like
) -> Array:
    def step(carry: tuple[Array, Array], entry: Array) -> tuple[tuple[Array, Array], Array]:
        is_first, total = carry
        total = where(is_first, entry, combine(total, entry))
        return (jnp.array(False), total), total

    x = jnp.moveaxis(x, axis, 0)
    start = jnp.array(True), jnp.zeros(x.shape[1:], x.dtype)
    return jnp.moveaxis(lax.scan(step, start, x, reverse=reverse)[1], 0, axis)


def _first_k(x: Array, k: int, axis: int, largest: bool) -> Array:
    """The places of the `k` least or largest entries, in order. Ties keep their order."""
    x = where(jnp.isnan(x), jnp.inf, x) if is_floating(x) else as_number(x)
    shape = *x.shape[:axis], k, *x.shape[axis + 1 :]
    like = shaped(x, shape), ShapeDtypeStruct(shape, jnp.int32)
    return cast(nodes("TopK", x, (k,), like=like, axis=axis, largest=int(largest))[1], like[1])


def _take(x: Array, places: Array, axis: int) -> Array:
    return node("GatherElements", x, places, like=shaped(x, places.shape), axis=axis)


def _top_k(x: Array, *, k: int, axis: int, **_: object) -> tuple[Array, Array]:
    places = _first_k(x, k, axis, largest=True)
    return _take(x, places, axis), places


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: object) -> list[Array]:
    """Stable sorts, from the last key to the first. NaN comes after infinity."""
    keys = [each for key in arrays[:num_keys] for each in [key != key] * is_floating(key) + [key]]
    order = None
    for key in reversed(keys):
        key = key if order is None else _take(key, order, dimension)
        places = _first_k(key, key.shape[dimension], dimension, largest=False)
        order = places if order is None else _take(order, places, dimension)
    assert order is not None
    return [_take(each, order, dimension) for each in arrays]


FUNCTIONS: Functions = {
    "argmax": partial(_arg, "ArgMax"),
    "argmin": partial(_arg, "ArgMin"),
    "cumlogsumexp": partial(_accumulate, jnp.logaddexp),
    "cummax": partial(_accumulate, lax.max),
    "cummin": partial(_accumulate, lax.min),
    "cumprod": partial(_accumulate, lax.mul),
    "cumsum": _cumsum,
    "reduce_and": lambda x, **params: ~_any(~x, **params),
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "reduce_or": _any,
    "reduce_prod": partial(_reduce, "ReduceProd"),
    "reduce_sum": partial(_reduce, "ReduceSum"),
    "sort": _sort,
    "top_k": _top_k,
}
