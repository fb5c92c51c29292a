"""Elementary functions of vectors. LLVM would call the C library once for each lane."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from jax.lax import RoundingMethod

from cells.backends.native.host import LANES
from cells.backends.native.language import (
    BOOL,
    Value,
    Variable,
    at_least,
    at_most,
    emit,
    external,
    routine,
    where,
)
from cells.backends.native.views import INTEGERS, VECTOR, bitcast

MANTISSA, BIAS = 23, 127  # Of a float32.
ROUNDER = 1.5 * 2**MANTISSA  # Adding this leaves the nearest integer in the low bits.
LOG2_HIGH = 0.693359375  # log 2 to nine bits, so that its product with an exponent is exact.
LOG2_LOW = math.log(2) - LOG2_HIGH
HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)  # Three float32s.
LARGE_ANGLE = 1e5  # Beyond this, those three are too few.


def intrinsic(name: str, *operands: Value) -> Value:
    return external(f"llvm.{name}.v{LANES}f32", VECTOR, *operands)


def exp(x: Value, correction: Value | None = None) -> Value:
    """exp(x + correction), where the correction is too small to be added to x."""
    half_scale, rest = _reduce(x, -87.4, 89.0, correction)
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
    n, m = _exponent_and_mantissa(x)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    return _with_limits_of_log(x, n * LOG2_HIGH + (n * LOG2_LOW + series))


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x (Goldberg, 1991)."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def power(x: Value, y: Value) -> Value:
    """exp(y·log|x|), with the signs and special cases of C's `pow`."""
    size = intrinsic("fabs", x)
    log_high, log_low = _precise_log(size)
    high, low = _exact_product(y, _with_limits_of_log(size, log_high))
    correction = where(intrinsic("fabs", high) < 100, low + y * log_low, 0)
    result = where(size == 1, 1, exp(high, correction))
    whole, even = (intrinsic("floor", z) == z for z in (y, y * 0.5))
    result = where(whole & ~even, intrinsic("copysign", result, x), result)
    return where(y == 0, 1, where((x < 0) & (x > -math.inf) & ~whole, math.nan, result))


def sin(x: Value) -> Value:
    return _unless_large("sin", x, where(x == 0, x, _sine(x, quarter_turns=0)))


def cos(x: Value) -> Value:
    return _unless_large("cos", x, _sine(x, quarter_turns=1))


def erf(x: Value) -> Value:
    size = intrinsic("fabs", x)
    return where(size < 0.7, _small_erf(x), intrinsic("copysign", 1 - _positive_erfc(size), x))


def erfc(x: Value) -> Value:
    size = intrinsic("fabs", x)
    tail = _positive_erfc(size)
    return where(size < 0.7, 1 - _small_erf(x), where(x < 0, 2 - tail, tail))


def nearest_integer(x: Value, ties: RoundingMethod) -> Value:
    return intrinsic("roundeven" if ties == RoundingMethod.TO_NEAREST_EVEN else "round", x)


def _small_erf(x: Value) -> Value:
    """Taylor's series, as x and a remainder, so that most of it is exact."""
    terms = [2 / math.pi**0.5 * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(8)]
    return x + x * polynomial(x * x, [terms[0] - 1, *terms[1:]])


def _positive_erfc(x: Value) -> Value:
    x = at_most(x, 10.0)  # The result has underflowed by then.
    high, low = _exact_product(x, -x)
    return exp(high, low) * polynomial((x - 2) / (x + 2), _erfc_coefficients()) / (1 + 2 * x)


@cache
def _erfc_coefficients() -> list[float]:
    """Of (1 + 2x)·exp(x²)·erfc(x), which is nearly flat, in q = (x − 2) / (x + 2), up to x = 10."""

    def flattened(q: float) -> float:
        x = 2 * (1 + q) / (1 - q)
        return (1 + 2 * x) * math.exp(x * x) * math.erfc(x)

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(flattened), 10, domain=[-1, 2 / 3])
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns·π/2). With x = n·π/2 + r, that is ±sin r or ±cos r."""
    shifted = x * (2 / math.pi) + ROUNDER
    n, r = shifted - ROUNDER, x
    for part in HALF_PI:
        r = intrinsic("fma", n, x.like(-part), r)
    taylor = [(-1) ** (k // 2) / math.factorial(k) for k in range(11)]
    sine = r + r * (r * r) * polynomial(r * r, taylor[3::2])
    cosine = 1 + (r * r) * polynomial(r * r, taylor[2::2])
    quadrant = bitcast(shifted, INTEGERS) + quarter_turns
    result = where((quadrant & 1) == 0, sine, cosine)
    return where((quadrant & 2) == 0, result, -result)


def _unless_large(name: str, x: Value, usual: Value) -> Value:
    """Large angles are rare, and need hundreds of bits of π, so the C library takes them."""
    large, result = intrinsic("fabs", x) > LARGE_ANGLE, Variable(usual)
    with emit().if_then(external(f"llvm.vector.reduce.or.v{LANES}i1", BOOL, large).raw, False):
        result.value = where(large, _lane_by_lane(name, x), usual)
    return result.value


_lane_by_lane = routine(intrinsic, shared=True, returns=VECTOR)


def _precise_log(x: Value) -> tuple[Value, Value]:
    """`log` as a sum of two numbers, good to 30 bits, since `power` magnifies its error 88-fold."""
    n, m = _exponent_and_mantissa(x)
    divisor, divisor_low = _exact_sum(m.like(1), m)
    s = (m - 1) / divisor
    s_low = (intrinsic("fma", -s, divisor, m - 1) - s * divisor_low) / divisor
    series = s * (s * s) * polynomial(s * s, [2 / k for k in (3, 5, 7, 9, 11)])
    high, low = _exact_sum(n * LOG2_HIGH, 2 * s)
    return _exact_sum(high, series + (low + n * LOG2_LOW + 2 * s_low * (1 + s * s)))


def _exponent_and_mantissa(x: Value) -> tuple[Value, Value]:
    """n and m, where x = 2ⁿ·m and √½ ≤ m < √2."""
    bits = bitcast(x, INTEGERS)
    n = (bits - bitcast(x.like(0.5**0.5), INTEGERS)) >> MANTISSA
    return Value(emit().sitofp(n.raw, VECTOR)), bitcast(bits - (n << MANTISSA), VECTOR)


def _with_limits_of_log(x: Value, finite: Value) -> Value:
    not_positive = where(x == 0, x.like(-math.inf), math.nan)
    return where(x > 0, where(x < math.inf, finite, x), not_positive)


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum and its error. `larger` is zero, or has at least the other's exponent."""
    rounded = larger + smaller
    return rounded, smaller - (rounded - larger)


def _exact_product(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded product and its error. With `*`, LLVM could fuse the rounding away."""
    rounded = Value(emit().fmul(x.raw, y.raw))
    return rounded, intrinsic("fma", x, y, -rounded)


def _reduce(
    x: Value, low: float, high: float, correction: Value | None = None
) -> tuple[Value, Value]:
    """2ⁿ / 2 and expm1(r), where x, clipped, is n·log 2 + r. 2ⁿ itself could overflow."""
    x = at_most(at_least(x, low), high)
    shifted = x * (1 / math.log(2)) + (ROUNDER + BIAS - 1)
    n = shifted - (ROUNDER + BIAS - 1)
    r = x - n * LOG2_HIGH - n * LOG2_LOW
    if correction is not None:
        r += correction
    taylor = polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return bitcast(bitcast(shifted, INTEGERS) << MANTISSA, VECTOR), r + r * r * taylor


def polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """From the constant term upwards, by Estrin's scheme, whose steps do not wait in one line."""
    if len(coefficients) == 1:
        return x.like(coefficients[0])
    pairs = [coefficients[n : n + 2] for n in range(0, len(coefficients), 2)]
    return polynomial(x * x, [low + x * high[0] if high else low for low, *high in pairs])
