"""Activation functions, which work entry by entry."""

import jax

from nnlib.ops.dispatch import operator
from nnlib.ops.elementwise import Floats, Numbers
from nnlib.ops.numerics import positive_part


@operator()
def logistic(x: Floats) -> Floats:
    """`1/(1 + e^−x)`.

    >>> print(nn.logistic(0.0))
    0.5
    """
    return jax.nn.sigmoid(x)


@operator()
def rectify(x: Numbers) -> Numbers:
    """`max(x, 0)`, with slope 0 at 0. NaN stays NaN.

    >>> print(nn.rectify(jnp.array([-1.0, 2.0])))
    [0. 2.]
    """
    return positive_part(x)


@operator()
def elu(x: Floats, alpha: Floats | float = 1.0) -> Floats:
    """`x` if `x > 0`, else `alpha·(e^x − 1)`. The slope at 0 is `alpha`.

    >>> print(f"{nn.elu(-1.0, alpha=2.0):.4f}")
    -1.2642
    """
    return jax.nn.elu(x, alpha)


@operator()
def selu(x: Floats) -> Floats:
    """`1.0507009873554805·elu(x, 1.6732632423543772)`.

    >>> print(f"{nn.selu(1.0):.4f}")
    1.0507
    """
    return jax.nn.selu(x)


@operator()
def silu(x: Floats, beta: Floats | float = 1.0) -> Floats:
    """`x·logistic(beta·x)`.

    >>> print(f"{nn.silu(1.0, beta=2.0):.4f}")
    0.8808
    """
    return x * jax.nn.sigmoid(beta * x)


@operator()
def softsign(x: Floats) -> Floats:
    """`x/(1 + |x|)`.

    >>> print(nn.softsign(-3.0))
    -0.75
    """
    return jax.nn.soft_sign(x)
