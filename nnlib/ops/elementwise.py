"""Elementwise arithmetic and special functions. Arguments broadcast as in NumPy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Num

from cells.precision import numpy_promotion
from nnlib.ops.dispatch import operator
from nnlib.ops.numerics import larger, magnitude

Floats = Float[Array, "*#batch"]
Numbers = Num[Array, "*#batch"]


@operator("promoted")
def negate(x: Numbers) -> Numbers:
    """`−x`.

    >>> print(nn.negate(2.0))
    -2.0
    """
    return -x


@operator()
def add(x: Numbers | float, y: Numbers | float) -> Numbers:
    """`x + y`.

    >>> print(nn.add(jnp.array([1.0, 2.0]), 0.5))
    [1.5 2.5]
    """
    return jnp.add(x, y)


@operator()
def subtract(x: Numbers | float, y: Numbers | float) -> Numbers:
    """`x − y`.

    >>> print(nn.subtract(1, jnp.array([0.25, 0.5])))
    [0.75 0.5 ]
    """
    return jnp.subtract(x, y)


@operator()
def cmult(x: Numbers | float, y: Numbers | float) -> Numbers:
    """`x·y`.

    >>> print(nn.cmult(2.0, 3.0))
    6.0
    """
    return jnp.multiply(x, y)


@operator()
def cdiv(x: Floats | float, y: Floats | float) -> Floats:
    """`x/y`.

    >>> print(nn.cdiv(3.0, 2.0))
    1.5
    """
    return _divide(x, y)


@jax.custom_jvp
def _divide(x: Any, y: Any) -> Array:
    return x / y


@_divide.defjvp
@numpy_promotion()
def _divide_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # JAX's own rule squares y, which underflows long before the gradient overflows.
    quotient = _divide(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


@operator()
def scale(x: Numbers, c: Num[Array, ""] | float) -> Numbers:
    """`c·x` for a scalar `c`.

    >>> print(nn.scale(jnp.array([1.0, 2.0]), 3))
    [3. 6.]
    """
    return x * c


@operator()
def pow(x: Floats | float, y: Floats | float) -> Floats:
    """`x^y`, with `0^0 = 1`. The gradient to `x` is 0 where `y = 0`, and to `y` where `x = 0`.

    >>> print(nn.pow(jnp.array([0.0, -2.0]), jnp.array([0.0, 3.0])))
    [ 1. -8.]
    """
    return _power(x, y)


@jax.custom_jvp
def _power(x: Any, y: Any) -> Array:
    return jnp.power(x, y)


@functools.partial(_power.defjvp, symbolic_zeros=True)
@numpy_promotion()
def _power_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, y), (dx, dy) = primals, tangents
    power, terms = _power(x, y), []
    if not isinstance(dx, SymbolicZero):
        terms.append(y * _power(jnp.where((x == 0) & (y == 0), 1, x), y - 1) * dx)
    # Left out for a constant y, or the logarithm of a negative x would spoil the other term.
    if not isinstance(dy, SymbolicZero):
        terms.append(jnp.where(x == 0, 0, power) * jnp.log(jnp.where(x == 0, 1, x)) * dy)
    return power, sum(terms, jnp.zeros_like(power))


@operator()
def min(x: Numbers | float, y: Numbers | float) -> Numbers:
    """The smaller, or NaN if either is. A tie sends the whole gradient to `y`.

    >>> print(*jax.grad(nn.min, (0, 1))(1.0, 1.0))
    0.0 1.0
    """
    return jnp.where(jnp.less(x, y) | jnp.isnan(x), x, y)


@operator()
def max(x: Numbers | float, y: Numbers | float) -> Numbers:
    """The larger, or NaN if either is. A tie sends the whole gradient to `y`.

    >>> print(nn.max(jnp.array([1.0, 3.0]), 2.0))
    [2. 3.]
    """
    return larger(x, y)


@operator()
def square(x: Numbers) -> Numbers:
    """`x²`.

    >>> print(nn.square(3.0))
    9.0
    """
    return jnp.square(x)


@operator()
def cube(x: Numbers) -> Numbers:
    """`x³`.

    >>> print(nn.cube(-2.0))
    -8.0
    """
    return x**3


@operator()
def sqrt(x: Floats) -> Floats:
    """`√x`, with slope +inf at 0.

    >>> print(nn.sqrt(9.0))
    3.0
    """
    return jnp.sqrt(x)


@operator()
def exp(x: Floats) -> Floats:
    """`e^x`.

    >>> print(f"{nn.exp(1.0):.4f}")
    2.7183
    """
    return jnp.exp(x)


@operator()
def log(x: Floats) -> Floats:
    """`ln x`, with slope +inf at 0.

    >>> print(f"{nn.log(2.0):.4f}")
    0.6931
    """
    return jnp.log(x)


@operator()
def tanh(x: Floats) -> Floats:
    """The hyperbolic tangent.

    >>> print(f"{nn.tanh(1.0):.4f}")
    0.7616
    """
    return jnp.tanh(x)


@operator()
def erf(x: Floats) -> Floats:
    """The error function, `2/√π` times the integral of `e^(−t²)` from 0 to `x`.

    >>> print(f"{nn.erf(1.0):.4f}")
    0.8427
    """
    return lax.erf(x)


@operator()
def abs(x: Numbers) -> Numbers:
    """The absolute value, with slope 0 at 0.

    >>> print(nn.abs(-2.0))
    2.0
    """
    return magnitude(x)


@operator()
def lgamma(x: Floats) -> Floats:
    """`ln |Γ(x)|`.

    >>> print(f"{nn.lgamma(4.0):.4f}")
    1.7918
    """
    return lax.lgamma(x)
