"""How much of each step of a chunk is left at each later one.

Arrays are `[B, heads, C, ·]`, for a chunk of C steps. Nothing is divided by a decay, and no
exponent is larger than the logarithm of a true decay, so a decay of zero is like any other.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

LEAST_LOG_DECAY = -1000.0  # Its exponential is zero even in float64.
GRID = 2.0**-7  # In float32, 64 multiples of this that are no less than the above add exactly.


def halves(size: int) -> list[Bool[np.ndarray, "C C"]]:
    """For blocks of 2, 4, 8 … steps, the pairs from a block's second half and its first.

    Each pair `i > j` is in exactly one of these.
    """
    i, j = np.indices((size, size))
    return [(i > j) & ((i ^ j) >> level == 1) for level in range(size.bit_length() - 1)]


def sum_steps(which: Bool[np.ndarray, "C C"], x: Array) -> Array:
    """Row `i` is the sum of the steps `j` where `which[i, j]`. On a CPU, `cumsum` is slower."""
    return jnp.einsum("ij,bhjk->bhik", which.astype(x.dtype), x, precision=lax.Precision.HIGHEST)


class Term(NamedTuple):
    """For the `pairs` of steps `i, j`, the decay is `scale[i] * weights[i, j] * scale[j]`."""

    pairs: Bool[np.ndarray, "C C"]
    weights: Float[Array, "B heads C C"] | None = None
    scale: Float[Array, "B heads C K"] | None = None

    def weigh(self, matrix: Array, diagonal: bool) -> Array:
        pairs = self.pairs if diagonal else np.tril(self.pairs, -1)
        return jnp.where(pairs[None, None], scaled(matrix, self.weights), 0)


class Decays(NamedTuple):
    """A chunk's decays. The last axis is 1, or K if each key has its own. None stands for ones."""

    terms: list[Term]
    since_start: Float[Array, "B heads C #K"] | None = None
    until_end: Float[Array, "B heads C #K"] | None = None
    whole: Float[Array, "B heads #K 1"] | None = None

    @classmethod
    def of(cls, log_decay: Array | None, size: int) -> Self:
        causal = np.tri(size, dtype=bool)
        if log_decay is None:
            return cls([Term(causal)])
        # After one large term, a plain running sum would round the small ones away. So the sums
        # are kept in two parts: a coarse one, which is exact, and a small remainder.
        log_decay = jnp.where(log_decay < LEAST_LOG_DECAY, LEAST_LOG_DECAY, log_decay)
        coarse = lax.stop_gradient(jnp.round(log_decay / GRID) * GRID)
        sums = sum_steps(causal, coarse), sum_steps(causal, log_decay - coarse)
        since_start = jnp.exp(sums[0] + sums[1])
        until_end = jnp.exp(sum(x[:, :, -1:] - x for x in sums))
        if log_decay.shape[-1] == 1:
            between = sum(x - x.mT for x in sums)
            terms = [Term(causal, weights=jnp.exp(jnp.where(causal[None, None], between, 0)))]
        else:
            terms = [Term(np.eye(size, dtype=bool))]
            for level, pairs in enumerate(halves(size)):
                terms.append(Term(pairs, scale=jnp.exp(sum(_to_middle(x, level) for x in sums))))
        return cls(terms, since_start, until_end, since_start[:, :, -1:].mT)

    def scores(self, q: Array, k: Array, *, diagonal: bool) -> Float[Array, "B heads C C"]:
        """`q[i] @ k[j]`, decayed from step `j` to step `i`, for `j < i` and the `diagonal`."""
        first, *rest = (
            term.weigh(scaled(q, term.scale) @ scaled(k, term.scale).mT, diagonal)
            for term in self.terms
        )
        return sum(rest, first)

    def scores_backward(self, q: Array, k: Array, d_scores: Array) -> tuple[Array, Array]:
        """For `scores` without the diagonal."""
        d_q, d_k = jnp.zeros_like(q), jnp.zeros_like(k)
        for term in self.terms:
            d_products = term.weigh(d_scores, diagonal=False)
            d_q += scaled(d_products @ scaled(k, term.scale), term.scale)
            d_k += scaled(d_products.mT @ scaled(q, term.scale), term.scale)
        return d_q, d_k


def scaled(x: Array, factor: Array | None) -> Array:
    return x if factor is None else x * factor


def _to_middle(sums: Array, level: int) -> Array:
    """The sum between each step and the middle of its block, whose halves have 2**level steps."""
    blocks = sums.reshape(*sums.shape[:2], -1, 2, 2**level, sums.shape[-1])
    sign = np.array([-1, 1], sums.dtype).reshape(1, 1, 1, 2, 1, 1)
    return (sign * (blocks - blocks[:, :, :, :1, -1:])).reshape(sums.shape)
