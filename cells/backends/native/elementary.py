"""Exponentials and logarithms of vectors. LLVM would call the C library once for each lane."""

import math
from collections.abc import Sequence

from llvmlite import ir

from cells.backends.native.language import Value, at_least, at_most, emit, where
from cells.backends.native.views import INTEGERS, VECTOR

MANTISSA, BIAS = 23, 127  # Of a float32.
ROUNDER = 1.5 * 2**MANTISSA  # Adding this leaves the nearest integer in the low bits.
LOG2_HIGH = 0.693359375  # log 2 to nine bits, so that its product with an exponent is exact.
LOG2_LOW = math.log(2) - LOG2_HIGH


def exp(x: Value) -> Value:
    half_scale, rest = _reduce(x, -87.4, 89.0)
    return (2 * rest + 2) * half_scale


def expm1(x: Value) -> Value:
    half_scale, rest = _reduce(x, -20.0, 89.0)
    return 2 * (half_scale * rest + (half_scale - 0.5))


def tanh(x: Value) -> Value:
    half_scale, rest = _reduce(x + x, -20.0, 20.0)
    half_expm1 = half_scale * rest + (half_scale - 0.5)
    return half_expm1 / (half_expm1 + 1)


def log(x: Value) -> Value:
    """With x = 2ⁿ·m and m near 1, n·log 2 + 2·atanh((m − 1) / (m + 1))."""
    bits = _cast(x, INTEGERS)
    n = (bits - _cast(x.like(0.5**0.5), INTEGERS)) >> MANTISSA
    m = _cast(bits - (n << MANTISSA), VECTOR)
    s, exponent = (m - 1) / (m + 1), Value(emit().sitofp(n.raw, VECTOR))
    series = s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    finite = exponent * LOG2_HIGH + (exponent * LOG2_LOW + series)
    not_positive = where(x == 0, x.like(-math.inf), math.nan)
    return where(x > 0, where(x < math.inf, finite, x), not_positive)


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x (Goldberg, 1991)."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def _reduce(x: Value, low: float, high: float) -> tuple[Value, Value]:
    """2ⁿ / 2 and expm1(r), where x, clipped, is n·log 2 + r. 2ⁿ itself could overflow."""
    x = at_most(at_least(x, low), high)
    shifted = x * (1 / math.log(2)) + (ROUNDER + BIAS - 1)
    n = shifted - (ROUNDER + BIAS - 1)
    r = x - n * LOG2_HIGH - n * LOG2_LOW
    taylor = _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return _cast(_cast(shifted, INTEGERS) << MANTISSA, VECTOR), r + r * r * taylor


def _polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """From the constant term upwards, by Estrin's scheme, whose steps do not wait in one line."""
    if len(coefficients) == 1:
        return x.like(coefficients[0])
    pairs = [coefficients[n : n + 2] for n in range(0, len(coefficients), 2)]
    return _polynomial(x * x, [low + x * high[0] if high else low for low, *high in pairs])


def _cast(x: Value, to: ir.Type) -> Value:
    return Value(emit().bitcast(x.raw, to))
