"""Linear attention over one chunk of steps, as matrix products, and its backward pass.

Step `j` adds `k[j] ⊗ u[j]` to the state S. Without `beta`, `u` is `v`. With it, `u` is
`beta * (v - recalled)`, where `recalled[j]` is what `k[j]` reads from S and from the steps before
`j`. That is a triangular system (Yang et al., 2024).
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from cells.linear.decays import LEAST_LOG_DECAY, Decays, halves, scaled, sum_steps

State = Float[Array, "B heads K V"]


class Steps(NamedTuple):
    """A whole sequence has the axes `[B, T, heads]`, and a chunk `[B, heads, C]`."""

    q: Float[Array, "*steps K"]
    k: Float[Array, "*steps K"]
    v: Float[Array, "*steps V"]
    log_decay: Float[Array, "*steps #K"] | None
    beta: Float[Array, "*steps 1"] | None


def forward(state: State, steps: Steps) -> tuple[State, Array, Array | None]:
    """The next state, the outputs, and the triangular system's inverse, if there is one."""
    q, k, u, log_decay, beta = steps
    decays, inverse = Decays.of(log_decay, q.shape[2]), None
    if beta is not None:
        inverse = _invert(beta * decays.scores(k, k, diagonal=False))
        u = inverse @ (beta * (u - scaled(k, decays.since_start) @ state))
    y = scaled(q, decays.since_start) @ state + decays.scores(q, k, diagonal=True) @ u
    return scaled(state, decays.whole) + scaled(k, decays.until_end).mT @ u, y, inverse


def backward(
    state: State, steps: Steps, inverse: Array | None, d_next: State, d_y: Array
) -> tuple[State, Steps]:
    """The gradients of `forward`'s arguments."""
    q, k, u, log_decay, beta = steps
    decays = Decays.of(log_decay, q.shape[2])
    if beta is not None and inverse is not None:
        error = u - scaled(k, decays.since_start) @ state
        u = inverse @ (beta * error)
        error -= decays.scores(k, k, diagonal=False) @ u

    def read_backward(query: Array, d_read: Array) -> tuple[Array, Array, State]:
        """For what `query` reads from S and from earlier steps: the gradients of it, `k` and S."""
        d_query, d_k = decays.scores_backward(query, k, d_read @ u.mT)
        d_query += scaled(d_read @ state.mT, decays.since_start)
        return d_query, d_k, scaled(query, decays.since_start).mT @ d_read

    d_q, d_k, d_state = read_backward(q, d_y)
    d_v = decays.scores(q, k, diagonal=True).mT @ d_y + scaled(k, decays.until_end) @ d_next
    # A step's running sum of `log_decay` scales what it reads up, and what it writes down.
    d_sums, d_beta = q * d_q - k * d_k, None
    # What a step reads of itself has not decayed. In `d_sums` it would only add its rounding.
    d_own = (d_y * u).sum(-1, keepdims=True)
    d_q, d_k = d_q + d_own * k, d_k + d_own * q
    if beta is not None and inverse is not None:
        d_u = inverse.mT @ d_v
        d_v, d_beta = beta * d_u, (d_u * error).sum(-1, keepdims=True)
        as_query, as_key, d_recalled = read_backward(k, -d_v)
        d_k, d_state = d_k + as_query + as_key, d_state + d_recalled
        d_sums += k * (as_query - as_key)

    d_k_kept, d_kept = scaled(u @ d_next.mT, decays.until_end), scaled(d_next, decays.whole)
    d_log_decay = None
    if log_decay is not None:
        d_log_decay = _d_log_decay(log_decay, d_sums, k * d_k_kept, (state * d_kept).sum(-1))
    return d_state + d_kept, Steps(d_q, d_k + d_k_kept, d_v, d_log_decay, d_beta)


def _d_log_decay(log_decay: Array, d_sums: Array, d_until_end: Array, d_whole: Array) -> Array:
    """From the gradients of its sums: up to each step, after each step, and over the chunk."""
    parts = d_sums, d_until_end, d_whole[:, :, None]
    if log_decay.shape[-1] == 1:
        parts = tuple(part.sum(-1, keepdims=True) for part in parts)  # type: ignore[assignment]
    earlier = np.tri(log_decay.shape[2], k=-1, dtype=bool)
    total = sum_steps(~earlier, parts[0]) + sum_steps(earlier, parts[1]) + parts[2]
    return jnp.where(log_decay < LEAST_LOG_DECAY, 0, total)


def _invert(lower: Array) -> Array:
    """`(1 + lower)⁻¹` for a strictly lower triangle, by inverting ever larger diagonal blocks.

    The series `1 - lower + lower² - …` would cancel terms of 10⁸ where keys repeat.
    """
    size, times = lower.shape[-1], partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    inverse = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape)
    for level, pairs in enumerate(halves(size)):
        corner = jnp.where(pairs[None, None], lower, 0)
        inverse -= times(times(inverse, corner), inverse) if level else corner
    return inverse
