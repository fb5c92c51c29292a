"""Careful pieces of arithmetic that several families share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """float32, or `dtype` if that is wider."""
    return np.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.float32)


def widen(x: ArrayLike) -> Array:
    """`x` in float32 or wider."""
    return jnp.asarray(x, wide_dtype(jnp.result_type(x, float)))


def safe_sqrt(x: Array) -> Array:
    """The square root, with slope 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def magnitude(x: Array) -> Array:
    """The absolute value, with slope 0 at 0."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def peak(x: Array, axis: int = -1) -> Array:
    """The maximum along `axis`, which stays, as a constant to shift scores by."""
    return jnp.max(lax.stop_gradient(x), axis, keepdims=True, initial=-jnp.inf)


def log_sum_exp(x: Array, axis: int) -> Array:
    """`ln Σ e^x`, with gradient 0 where every term is −inf."""
    shift = peak(x, axis)
    shift = jnp.where(jnp.isfinite(shift), shift, 0)
    total = jnp.sum(jnp.exp(x - shift), axis)
    logarithm = jnp.log(jnp.where(total == 0, 1, total)) + shift.squeeze(axis)
    return jnp.where(total == 0, -jnp.inf, logarithm)


def centre(x: Array, axes: tuple[int, ...]) -> Array:
    """`x` minus its mean: exactly zero if `x` is constant, and accurate if it is far from zero."""
    # Any entry cancels a common offset as well as the maximum does, and costs no pass over x.
    first = tuple(slice(1 if axis in axes else None) for axis in range(-x.ndim, 0))
    shifted = x - lax.stop_gradient(x[first])
    return shifted - jnp.mean(shifted, axes, keepdims=True)


@jax.custom_jvp
def with_gradient(value: Array, source: Array, factor: ArrayLike) -> Array:
    """`value`, exactly, but with the derivative of `factor * source`."""
    return value


@with_gradient.defjvp
def _with_gradient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, _, factor = primals
    return with_gradient(*primals), (factor * tangents[1]).astype(value.dtype)
