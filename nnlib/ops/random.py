"""Random arrays, noise and dropout. Half-precision results are drawn in float32 and rounded."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells.checks import Unmet
from cells.precision import wide_dtype
from nnlib.ops import checks
from nnlib.ops.dispatch import operator
from nnlib.ops.numerics import widen

Setting = Float[Array, "..."] | float


def _check_draw(shape: Sequence[int], **settings: Setting) -> checks.Shape:
    shape = checks.check_sizes("shape", shape)
    checks.check_fits(shape, **settings)
    return shape


@operator("as given", stddev=checks.non_negative)
def random_normal(
    key: PRNGKeyArray,
    shape: Sequence[int],
    mean: Setting = 0.0,
    stddev: Setting = 1.0,
    dtype: DTypeLike | None = None,
) -> Float[Array, "..."]:
    """Draws from the normal distribution.

    >>> print(nn.random_normal(jax.random.key(0), (10_000,), mean=5.0).mean().round())
    5.0
    """
    shape, dtype = _check_draw(shape, mean=mean, stddev=stddev), checks.check_floating(dtype)
    return (jax.random.normal(key, shape, wide_dtype(dtype)) * stddev + mean).astype(dtype)


@operator("as given", p=checks.probability)
def random_bernoulli(
    key: PRNGKeyArray,
    shape: Sequence[int],
    p: Setting,
    scale: Setting = 1.0,
    dtype: DTypeLike | None = None,
) -> Float[Array, "..."]:
    """`scale` with probability `p`, else 0.

    >>> print(nn.random_bernoulli(jax.random.key(0), (2,), p=1.0, scale=3.0))
    [3. 3.]
    """
    hit = jax.random.bernoulli(key, widen(p), _check_draw(shape, p=p, scale=scale))
    return jnp.where(hit, scale, 0).astype(float if dtype is None else dtype)


def _ordered(name: str, arguments: dict[str, Any]) -> None:
    left, right = arguments["left"], arguments["right"]
    if not isinstance(left, jax.Array) and not isinstance(right, jax.Array):
        checks.check_broadcast("left and right", np.shape(left), np.shape(right))
        if not np.all(left <= right):
            raise Unmet("left ≤ right", f"{left} and {right}")


@operator("as given", left=_ordered, right=_ordered)
def random_uniform(
    key: PRNGKeyArray,
    shape: Sequence[int],
    left: Setting = 0.0,
    right: Setting = 1.0,
    dtype: DTypeLike | None = None,
) -> Float[Array, "..."]:
    """Draws from the uniform distribution on `[left, right)`.

    >>> print(jnp.floor(nn.random_uniform(jax.random.key(0), (2,), 3.0, 4.0)))
    [3. 3.]
    """
    shape, dtype = _check_draw(shape, left=left, right=right), checks.check_floating(dtype)
    unit = jax.random.uniform(key, shape, wide_dtype(dtype))
    draws = (unit * (widen(right) - widen(left)) + left).astype(dtype)
    # Rounding can carry a draw up to `right` itself.
    last = jnp.nextafter(*(lax.stop_gradient(jnp.asarray(end, dtype)) for end in (right, left)))
    return jnp.where(draws > last, last, draws)


@operator("as given", beta=checks.positive)
def random_gumbel(
    key: PRNGKeyArray,
    shape: Sequence[int],
    mu: Setting = 0.0,
    beta: Setting = 1.0,
    dtype: DTypeLike | None = None,
) -> Float[Array, "..."]:
    """`mu − beta·ln(−ln U)` for uniform `U`, always finite.

    >>> print(nn.random_gumbel(jax.random.key(0), (10_000,)).mean().round(1))
    0.6
    """
    shape, dtype = _check_draw(shape, mu=mu, beta=beta), checks.check_floating(dtype)
    return (jax.random.gumbel(key, shape, wide_dtype(dtype)) * beta + mu).astype(dtype)


@operator("as given", stddev=checks.non_negative)
def noise(key: PRNGKeyArray | None, x: Float[Array, "..."], stddev: Setting) -> Float[Array, "..."]:
    """`x` plus independent normal noise, or `x` itself if `key` is None.

    >>> print(nn.noise(jax.random.key(0), jnp.zeros(10_000), 2.0).std().round())
    2.0
    """
    x = jnp.asarray(x)
    checks.check_fits(x.shape, stddev=stddev)
    dtype = checks.check_floating(x.dtype)
    if key is None:
        return x
    return (x + jax.random.normal(key, x.shape, wide_dtype(dtype)) * stddev).astype(dtype)


def _drop(key: PRNGKeyArray | None, x: Array, p: Setting, draws: checks.Shape) -> Array:
    """Dropout with a mask of shape `draws`. A traced `p` outside [0, 1] gives NaN."""
    x = jnp.asarray(x)
    checks.check_fits(draws, p=p)
    dtype = checks.check_floating(x.dtype)
    if key is None:
        return x
    p = widen(p)
    zero = jnp.where((p >= 0) & (p <= 1), 0, jnp.nan)
    factor = 1 / jnp.where(p == 1, 1, 1 - p) + zero
    kept = jax.random.uniform(key, draws, jnp.float32) >= p
    return jnp.where(kept, x * factor, zero).astype(dtype)


@operator("as given", p=checks.probability)
def dropout(key: PRNGKeyArray | None, x: Float[Array, "..."], p: Setting) -> Float[Array, "..."]:
    """Zero each entry with probability `p`, and multiply survivors by `1/(1 − p)`.

    Like every dropout, it returns `x` itself if `key` is None, and zeros if `p` is 1.

    >>> print(np.unique(nn.dropout(jax.random.key(0), jnp.ones(100), 0.75)))
    [0. 4.]
    """
    return _drop(key, x, p, np.shape(x))


@operator("as given", p=checks.probability)
def dropout_dim(
    key: PRNGKeyArray | None, x: Float[Array, "..."], axis: int, p: Setting
) -> Float[Array, "..."]:
    """Dropout in which one draw is shared along `axis`.

    >>> print(np.unique(nn.dropout_dim(jax.random.key(0), jnp.ones((50, 3)), 1, 0.5).sum(1)))
    [0. 6.]
    """
    draws = list(np.shape(x))
    draws[checks.check_axis(axis, np.shape(x))] = 1
    return _drop(key, x, p, tuple(draws))


@operator("as given", p=checks.probability)
def dropout_batch(
    key: PRNGKeyArray | None, x: Float[Array, "b ..."], p: Setting
) -> Float[Array, "b ..."]:
    """Dropout with one draw for each index of axis 0.

    >>> print(np.unique(nn.dropout_batch(jax.random.key(0), jnp.ones((50, 3)), 0.5).sum(1)))
    [0. 6.]
    """
    return _drop(key, x, p, (x.shape[0],) + (1,) * (x.ndim - 1))


@operator("as given", p=checks.probability)
def block_dropout(
    key: PRNGKeyArray | None, x: Float[Array, "..."], p: Setting
) -> Float[Array, "..."]:
    """Dropout with one draw for the whole array.

    >>> nn.block_dropout(jax.random.key(0), jnp.ones(3), 0.5).tolist() in ([0, 0, 0], [2, 2, 2])
    True
    """
    return _drop(key, x, p, (1,) * np.ndim(x))
