"""The softmax family and normalisation. A score of −inf masks its entry."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from nnlib.ops import checks, simplex
from nnlib.ops.dispatch import operator
from nnlib.ops.indexing import Set, as_mask
from nnlib.ops.numerics import centre, deviation, widen

Vector = Float[Array, "*#batch n"]


@operator()
def softmax(x: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
    """`e^x / Σ e^x` along `axis`.

    >>> print(nn.softmax(jnp.array([1e4, -jnp.inf, 1e4])))
    [0.5 0.  0.5]
    """
    return jax.nn.softmax(x, checks.check_axis(axis, x.shape))


@operator(restrict=checks.non_empty_set)
def log_softmax(x: Vector, restrict: Set | None = None) -> Vector:
    """`x − ln Σ e^x`. With the set `restrict`, the sum runs over it and other entries are −inf.

    A set is integers `[..., k]`, where a repeat counts once, or a boolean mask `[..., n]`.

    >>> print(nn.log_softmax(jnp.array([1.0, 2.0, 3.0]), restrict=[1]))
    [-inf   0. -inf]
    """
    if restrict is None:
        return jax.nn.log_softmax(x) if x.size else x
    inside, in_range = as_mask("restrict", restrict, x.shape[-1])
    result = jnp.where(inside, jax.nn.log_softmax(jnp.where(inside, x, -jnp.inf)), -jnp.inf)
    return jnp.where(in_range, result, jnp.nan)


@operator()
def sparsemax(x: Vector) -> Vector:
    """`max(x − τ, 0)`, with `τ` such that the sum is 1 (Martins and Astudillo, 2016).

    >>> print(nn.sparsemax(jnp.array([1.0, 0.5, -1.0])))
    [0.75 0.25 0.  ]
    """
    return simplex.project(x)


@operator("as given")
def constrained_softmax(x: Vector, u: Vector) -> Vector:
    """`min(u, t·e^x)`, with `t` such that the sum is 1 (Martins and Kreutzer, 2017).

    It is NaN if a bound is negative, or if those of the unmasked entries add up to less than 1
    by more than rounding.

    >>> print(nn.constrained_softmax(jnp.array([200.0, 0.0, 0.0]), jnp.array([0.5, 1.0, 1.0])))
    [0.5  0.25 0.25]
    """
    dtype, bound_rounding = jnp.result_type(x, u, float), jnp.finfo(jnp.result_type(u, float)).eps
    x, u = jnp.broadcast_arrays(widen(x.astype(dtype)), widen(u.astype(dtype)))
    sum_rounding = (4 + jnp.sqrt(jnp.asarray(x.shape[-1], x.dtype))) * jnp.finfo(x.dtype).eps
    in_domain = (u >= 0) & (x < jnp.inf)
    room = jnp.where(in_domain, jnp.where(x == -jnp.inf, 0, u), jnp.nan).sum(-1, keepdims=True)
    feasible = room >= 1 - float(bound_rounding) - sum_rounding
    capped = simplex.find_capped(lax.stop_gradient(x), lax.stop_gradient(u))
    return jnp.where(feasible, simplex.share(x, u, capped), jnp.nan).astype(dtype)


@operator()
def layer_norm(x: Vector, g: Vector, b: Vector) -> Vector:
    """`g·(x − μ)/(σ + 1e-8) + b` over the last axis. Where `σ = 0` the result is `b`.

    >>> print(nn.layer_norm(jnp.array([1.0, 5.0]), jnp.array([2.0, 3.0]), jnp.ones(2)))
    [-1.  4.]
    """
    return g * (centre(x, (-1,)) * (1 / (deviation(x, (-1,)) + 1e-8))) + b


@operator()
def weight_norm(
    w: Float[Array, "*#batch"],
    g: Float[Array, "*#batch"] | float,
    axis: int | Sequence[int] | None = None,
) -> Float[Array, "*batch"]:
    """`g·w/‖w‖`, with the 2-norm over all of `w` or over `axis`. It is 0 where the norm is.

    >>> print(nn.weight_norm(jnp.array([3.0, 4.0]), 10.0))
    [6. 8.]
    """
    squares = jnp.sum(w**2, checks.check_axes(axis, w.shape), keepdims=True)
    zero = squares == 0
    return g * (w * jnp.where(zero, 0, 1 / jnp.sqrt(jnp.where(zero, 1, squares))))
