"""Projections onto the probability simplex, found by a few passes over the scores and no sort."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from nnlib.ops.numerics import max_for_shift, positive_part


def _fixed_point(step: Callable[[Any], Any], start: Any) -> Any:
    """Apply `step` until it changes nothing. The state must never hold NaN."""

    def advance(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        new = step(carry[0])
        changes = jax.tree.map(lambda before, after: jnp.any(before != after), carry[0], new)
        return new, jax.tree.reduce(jnp.logical_or, changes)

    return lax.while_loop(lambda carry: carry[1], advance, (start, jnp.array(True)))[0]


def _total(x: Array, where: Array) -> Array:
    return jnp.sum(jnp.where(where, x, 0), -1, keepdims=True)


def _count(members: Array, like: Array) -> Array:
    return jnp.sum(members, -1, like.dtype, keepdims=True)


@jax.custom_jvp
def project(x: Array) -> Array:
    """The nearest point of the simplex: `max(x − τ, 0)`, with `τ` such that the sum is 1.

    The sum is convex and piecewise linear in `τ`, so Newton's method from below (Michelot's
    algorithm) only ever drops entries, and stops at the exact root.
    """
    top = max_for_shift(x)
    shifted = x - top

    def raise_threshold(threshold: Array) -> Array:
        # A NaN score stays in the support, and is recorded as an infinite threshold.
        support = ~(shifted <= threshold)
        root = (_total(shifted, support) - 1) / _count(support, x)
        return jnp.where(jnp.isnan(root), jnp.inf, jnp.maximum(threshold, root))

    # No probability exceeds 1, so the threshold is at most 1 below the top score.
    threshold = _fixed_point(raise_threshold, jnp.full_like(top, -1))
    return positive_part(shifted - jnp.where(threshold == jnp.inf, jnp.nan, threshold))


@project.defjvp
def _project_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    p, dx = project(*primals), tangents[0]
    support = p > 0
    return p, jnp.where(support, dx - _total(dx, support) / _count(support, p), 0)


def share(x: Array, u: Array, capped: Array) -> Array:
    """`u` where capped. The other entries share what is left in proportion to `e^x`."""
    free = ~capped & (x != -jnp.inf)
    left = 1 - _total(u, capped)
    left -= lax.stop_gradient(jnp.minimum(left, 0))  # Negative only by rounding.
    weights = jnp.exp(jnp.where(free, x - max_for_shift(jnp.where(free, x, -jnp.inf)), -jnp.inf))
    total = jnp.sum(weights, -1, keepdims=True)
    return jnp.where(capped, u, weights * (left / jnp.where(total == 0, 1, total)))


def find_capped(x: Array, u: Array) -> Array:
    """Where `t·e^x > u`, for the `t` at which `Σ min(u, t·e^x) = 1`.

    Capping whatever exceeds its bound and sharing again is exact, but on widely spread scores
    it caps one entry a pass. So bisection first finds `t` from below to within a factor of e.
    """
    live = x != -jnp.inf

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle, wide = low / 2 + high / 2, high - low > 1
        short = jnp.sum(jnp.minimum(u, jnp.exp(x + middle)), -1, keepdims=True) < 1
        return jnp.where(wide & short, middle, low), jnp.where(wide & ~short, middle, high)

    # At `low` no entry exceeds 1/n, and at `high` every entry has reached its bound.
    low = jnp.nextafter(
        -max_for_shift(x) - jnp.log(jnp.maximum(jnp.asarray(x.shape[-1], x.dtype), 1)), -jnp.inf
    )
    high = max_for_shift(jnp.where(live, jnp.log(jnp.minimum(u, 1)) - x, -jnp.inf))
    low, _ = _fixed_point(halve, (jnp.nan_to_num(low), jnp.nan_to_num(high)))
    surely = live & ((u == 0) | (jnp.exp(x + low) > u))
    return _fixed_point(lambda capped: capped | (share(x, u, capped) > u), surely)
