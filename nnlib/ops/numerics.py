"""Careful pieces of arithmetic that several families share.

On CPU, XLA hands a reduction and the arithmetic that feeds it to a fast library, unless that
arithmetic holds a `where`. So rules for kinks live in derivatives when they can. But in JAX 0.10
that library's maximum and minimum lose NaN, so no operator relies on them to keep it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from cells.precision import numpy_promotion, wide_dtype


def widen(x: ArrayLike) -> Array:
    """`x` in float32 or wider."""
    return jnp.asarray(x, wide_dtype(jnp.result_type(x, float)))


@jax.custom_jvp
def magnitude(x: Array) -> Array:
    """The absolute value, with slope 0 at 0."""
    return jnp.abs(x)


magnitude.defjvps(lambda dx, _, x: jnp.sign(x) * dx)


def larger(x: ArrayLike, y: ArrayLike) -> Array:
    """The maximum, or NaN if either is, with the derivative of `y` at a tie."""
    return jnp.where(jnp.greater(x, y) | jnp.isnan(x), x, y)


def positive_part(x: Array) -> Array:
    """`max(x, 0)`, with slope 0 at 0. NaN stays NaN."""
    return jnp.where(x <= 0, 0, x)


def nan_where(bad: Array, x: ArrayLike) -> Array:
    """`x`, with NaN where `bad`. A constant NaN would alarm `jax_debug_nans` even if unused."""
    dtype = jnp.result_type(x, float)
    return jnp.where(bad, jnp.sqrt(-jnp.asarray(bad, np.float32)).astype(dtype), x)


def keeping_nan(extreme: Array, x: Array, add_up: Callable[[Array], Array]) -> Array:
    """A maximum or minimum of `x`, made NaN wherever the matching sum `add_up` meets a NaN."""
    if jax.__version_info__ >= (0, 12) or not jnp.issubdtype(x.dtype, jnp.floating):
        return extreme
    lost = lax.platform_dependent(
        lax.stop_gradient(x),
        cpu=lambda x: jnp.isnan(add_up(jnp.abs(x))),
        default=lambda _: jnp.zeros(extreme.shape, bool),
    )
    return jnp.where(lost, jnp.nan, extreme)


def max_for_shift(x: Array, axis: int = -1) -> Array:
    """The maximum along `axis`, which stays. It has no gradient, since a shift cancels."""
    return jnp.max(lax.stop_gradient(x), axis, keepdims=True, initial=-jnp.inf)


def log_sum_exp(
    top: Array, sum_exp: Callable[[Array], Array]
) -> tuple[Array, Callable[[Array], Array]]:
    """`ln Σ e^x`, and its slope as a function of a term, given `max x` and `s ↦ Σ e^(x − s)`.

    Where every term is −inf, they are −inf and 0.
    """
    shift = lax.stop_gradient(jnp.where(jnp.isfinite(top), top, 0))
    total = sum_exp(shift)
    log_total = jnp.log(jnp.where(total == 0, 1, total))
    value = log_total + jnp.where(top == -jnp.inf, -jnp.inf, shift)
    return value, lambda x: jnp.exp(subtract_both(x, shift, log_total))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def centre(x: Array, axes: tuple[int, ...]) -> Array:
    """`x` minus its mean: exactly zero if `x` is constant, and accurate if it is far from zero."""
    # Any entry cancels a common offset as well as the maximum does, and costs no pass over x.
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(-x.ndim, 0))]
    return subtract_both(x, first, jnp.mean(x - first, axes, keepdims=True))


@centre.defjvp
def _centre_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return centre(x, axes), dx - jnp.mean(dx, axes, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def deviation(x: Array, axes: tuple[int, ...]) -> Array:
    """The population standard deviation over `axes`, which stay, with gradient 0 where it is 0."""
    return jnp.sqrt(jnp.mean(centre(x, axes) ** 2, axes, keepdims=True))


@deviation.defjvp
def _deviation_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    sigma = deviation(x, axes)
    change = jnp.mean(centre(x, axes) * dx, axes, keepdims=True)
    return sigma, jnp.where(sigma == 0, 0, change / jnp.where(sigma == 0, 1, sigma))


def subtract_both(x: Array, large: Array, small: Array) -> Array:
    """`(x − large) − small`, as accurately, without the term `x − large`.

    `small` comes from a reduction of that term, and XLA would store it whole to use it twice.
    """
    rounded = large + small
    return (x - rounded) - (small - (rounded - large))


@jax.custom_jvp
def with_gradient(value: Array, source: Array, factor: ArrayLike) -> Array:
    """`value`, exactly, but with the derivative of `factor * source`."""
    return value


@with_gradient.defjvp
@numpy_promotion()
def _with_gradient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, _, factor = primals
    return with_gradient(*primals), (factor * tangents[1]).astype(value.dtype)
