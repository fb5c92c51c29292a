"""Operators that combine a list of arrays, entry by entry. The arrays broadcast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells.precision import numpy_promotion
from nnlib.ops.dispatch import operator
from nnlib.ops.elementwise import Floats, Numbers
from nnlib.ops.numerics import larger, log_sum_exp


@operator()
def esum(xs: Sequence[Numbers]) -> Numbers:
    """The sum of the arrays.

    >>> print(nn.esum([jnp.array([1.0, 2.0]), 10.0]))
    [11. 12.]
    """
    return functools.reduce(jnp.add, xs)


@operator()
def average(xs: Sequence[Floats]) -> Floats:
    """The mean of the arrays.

    >>> print(nn.average([jnp.array([1.0, 3.0]), 5.0]))
    [3. 4.]
    """
    return functools.reduce(jnp.add, xs) / len(xs)


@operator()
def emax(xs: Sequence[Numbers]) -> Numbers:
    """The maximum of the arrays. A tie sends the whole gradient to the first.

    >>> print(*jax.grad(nn.emax)([1.0, 3.0, 3.0]))
    0.0 1.0 0.0
    """
    return functools.reduce(lambda best, x: larger(x, best), xs)


@operator()
def logsumexp(xs: Sequence[Floats]) -> Floats:
    """`ln Σ e^xs[i]`. Where all are −inf it is −inf, with gradient 0.

    >>> print(f"{nn.logsumexp([0.0, 0.0, -jnp.inf]):.4f}")
    0.6931
    """
    return _logsumexp(xs)


def _logsumexp_parts(xs: Sequence[Array]) -> tuple[Array, Callable[[Array], Array]]:
    top = functools.reduce(jnp.maximum, xs)
    return log_sum_exp(top, lambda by: functools.reduce(jnp.add, [jnp.exp(x - by) for x in xs]))


@jax.custom_jvp
def _logsumexp(xs: Sequence[Array]) -> Array:
    return _logsumexp_parts(xs)[0]


@_logsumexp.defjvp
@numpy_promotion()
def _logsumexp_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Recomputing each exponential is cheaper than storing it.
    (xs,), (dxs,) = primals, tangents
    value, slope = _logsumexp_parts(xs)
    return value, functools.reduce(jnp.add, [slope(x) * dx for x, dx in zip(xs, dxs, strict=True)])
