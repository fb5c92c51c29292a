"""Arithmetic, comparisons and casts. ONNX broadcasts wherever JAX's primitives do."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from nnlib.interop.onnx_export.rules.node import (
    Functions,
    Like,
    as_number,
    cast,
    is_floating,
    node,
    where,
)

_SAME_NAME = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf",
    "exp", "floor", "log", "max", "min", "mul", "pow", "sin", "sinh", "sqrt", "sub", "tan", "tanh",
]  # fmt: skip
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _arithmetic(operator: str) -> Callable[..., Array]:
    def apply(*operands: Array, out: Like, **_: object) -> Array:
        numbers = [as_number(each.astype(out.dtype)) for each in operands]
        result = node(operator, *numbers, like=out)
        return cast(result, out) if out.dtype == bool else result

    return apply


def _comparison(operator: str) -> Callable[..., Array]:
    return lambda x, y, *, out: node(operator, as_number(x), as_number(y), like=out)


def _logic(operator: str) -> Callable[..., Array]:
    return lambda *operands, out: node(
        operator if out.dtype == bool else f"Bitwise{operator}", *operands, like=out
    )


def _convert_element_type(x: Array, *, out: Like, **_: object) -> Array:
    if x.dtype == out.dtype:
        return x
    if not is_floating(x) or not jnp.issubdtype(out.dtype, jnp.integer):
        return cast(x, out)
    # JAX saturates, and makes NaN zero. ONNX leaves both undefined.
    result, limits = cast(where(x != x, 0, x), out), jnp.iinfo(out.dtype)
    result = where(x >= float(limits.max), jnp.array(limits.max, out.dtype), result)
    return where(x <= float(limits.min), jnp.array(limits.min, out.dtype), result)


def _div(x: Array, y: Array, *, out: Like) -> Array:
    if is_floating(x):
        return node("Div", x, y, like=out)
    # Dividing by zero, or the least integer by -1, would stop the runtime.
    all_ones = ~jnp.zeros((), y.dtype)
    negates = (y < 0) & (y == all_ones)
    quotient = node("Div", x, where((y == 0) | negates, 1, y), like=out)
    return where(y == 0, all_ones, where(negates, 0 - x, quotient))


def _rem(x: Array, y: Array, *, out: Like) -> Array:
    return node("Mod", x, y, like=out, fmod=1) if is_floating(x) else x - lax.div(x, y) * y


def _integer_pow(x: Array, *, y: int, out: Like) -> Array:
    if y <= 0:
        return 1 / x**-y if y else jnp.ones_like(x)
    if y <= 2:
        return x * x if y == 2 else x
    return lax.square(x ** (y // 2)) * x if y % 2 else lax.square(x ** (y // 2))


def _round(x: Array, *, rounding_method: lax.RoundingMethod, out: Like) -> Array:
    even = node("Round", x, like=out)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return where(jnp.abs(x - even) == 0.5, x + jnp.sign(x) / 2, even)


def _log1p(x: Array, **_: object) -> Array:
    """The second factor undoes the rounding of `1 + x`."""
    u = 1 + x
    return where((u == 1) | (u == jnp.inf), x, jnp.log(u) * (x / (u - 1)))


def _expm1(x: Array, **_: object) -> Array:
    u = jnp.exp(x)
    return where(jnp.abs(x) < 0.5, jnp.tanh(x / 2) * (u + 1), u - 1)


def _erfc(x: Array, **_: object) -> Array:
    """In the tail, where `1 - erf(x)` cancels, Laplace's continued fraction."""
    fraction = functools.reduce(lambda rest, n: x + n / 2 / rest, range(16, 0, -1), x)
    return where(x < 2, 1 - lax.erf(x), jnp.exp(-x * x) / (fraction * math.sqrt(math.pi)))


def _select_n(which: Array, first: Array, *others: Array, **_: object) -> Array:
    for index, case in enumerate(others, 1):
        first = where(which if which.dtype == bool else which == index, case, first)
    return first


FUNCTIONS: Functions = {
    **{name: _arithmetic(name.capitalize()) for name in _SAME_NAME},
    **{name: _comparison(operator) for name, operator in _COMPARISONS.items()},
    **{name: _logic(name.capitalize()) for name in ("and", "or", "xor", "not")},
    "add_any": _arithmetic("Add"),
    "clamp": lambda low, x, high, **_: lax.min(lax.max(x, low), high),
    "convert_element_type": _convert_element_type,
    "div": _div,
    "erfc": _erfc,
    "exp2": lambda x, **_: 2.0**x,
    "expm1": _expm1,
    "integer_pow": _integer_pow,
    "is_finite": lambda x, **_: jnp.abs(x) < jnp.inf,
    "log1p": _log1p,
    "log2": lambda x, **_: jnp.log(x) / math.log(2),
    # ONNX Runtime's Sigmoid is exact only absolutely, so its logarithm would be far off. Inside a
    # loop, its fusion of `1 / x * y` can lose `y`.
    "logistic": lambda x, *, out, **_: node("Reciprocal", 1 + jnp.exp(-x), like=out),
    "ne": lambda x, y, **_: ~(x == y),
    "neg": lambda x, *, out: node("Neg", x, like=out) if x.dtype.kind != "u" else 0 - x,
    "one_minus_square": lambda x, **_: (1 + x) * (1 - x),
    "rem": _rem,
    "round": _round,
    "rsqrt": lambda x, *, out, **_: node("Reciprocal", jnp.sqrt(x), like=out),
    "select_n": _select_n,
    "sign": lambda x, *, out: where(x != x, x, node("Sign", x, like=out)),
    "square": lambda x, **_: x * x,
}
