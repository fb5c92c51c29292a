"""Sums and maxima over all paths through a chain of scores.

    path's score = Σ scores[t, path[t]] + Σ transitions[path[t - 1], path[t]]

The sums are products of probabilities, which are fast. Where those could underflow, the whole batch
is done again in logarithms. So both ways give the exact result, to rounding.
"""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from cells.masking import zero_unless

# A GPU would round the probabilities to ten bits.
_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Chain(NamedTuple):
    """A sequence's live steps come first, and its other scores are zero."""

    scores: Float[Array, "T B K"]
    transitions: Float[Array, "K K"]
    live: Bool[Array, "T B"]

    @property
    def moves_on(self) -> Bool[Array, "T B"]:
        """Whether a live step follows."""
        return _next(self.live)

    def centred(self) -> Self:
        """The same distribution, with 0 as each step's best score and as the best transition."""
        scores = self.scores - _finite_max(self.scores, -1)
        return self._replace(
            scores=scores, transitions=self.transitions - _finite_max(self.transitions, None)
        )


class Expectations(NamedTuple):
    """The log normaliser, and its gradients for each sequence."""

    log_normaliser: Float[Array, " B"]
    tags: Float[Array, "T B K"]  # The probability of each tag at each step.
    moves: Float[Array, "B K K"]  # How often each transition is expected.


def path_score(chain: Chain, path: Int[Array, "T B"]) -> Float[Array, " B"]:
    is_chosen = path[..., None] == lax.broadcasted_iota(path.dtype, chain.scores.shape, 2)
    moves = zero_unless(chain.moves_on, chain.transitions[path, _next(path)])
    return (zero_unless(is_chosen, chain.scores).sum(-1) + moves).sum(0)


def best_path(chain: Chain) -> Int[Array, "T B"]:
    """Viterbi's algorithm. Finding a maximum's place is slow, so that is done only on the path."""

    def forward(arriving: Array, scores: Array) -> tuple[Array, Array]:
        best = arriving + scores
        best -= _finite_max(best, -1)
        return (best[:, :, None] + chain.transitions[None]).max(1), best

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        best, moves_on = step
        leaving = zero_unless(moves_on[:, None], chain.transitions.T[later])
        tags = jnp.argmax(best + leaving, -1).astype(jnp.int32)
        return tags, tags

    _, best = lax.scan(forward, _per_tag(chain, 0), chain.scores)
    last = _per_tag(chain, 0)[:, 0].astype(jnp.int32)
    return lax.scan(back, last, (best, chain.moves_on), reverse=True)[1]


@jax.custom_jvp
def log_normaliser(chain: Chain) -> Float[Array, " B"]:
    """The log of the sum over all paths of exp(score), for a centred chain."""
    forward = _forward(chain)
    return lax.cond(forward.is_exact, lambda: forward.log_normaliser, lambda: _in_logs(chain))


@log_normaliser.defjvp
def _by_expectations(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    """This is linear in the tangents, so its transpose is the backward pass."""
    found, (d,) = expectations(*primals), tangents
    moved = (found.tags * d.scores).sum((0, 2)) + _einsum("bij,ij->b", found.moves, d.transitions)
    return found.log_normaliser, moved


@jax.custom_jvp
def expectations(chain: Chain) -> Expectations:
    """The forward-backward algorithm, for a centred chain."""
    forward = _forward(chain)
    fast, careful = partial(_backward, chain, forward), partial(_expectations_in_logs, chain)
    return lax.cond(forward.is_exact, fast, careful)


@expectations.defjvp
def _by_logs(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Expectations, Expectations]:
    """A derivative of the products would square numbers that only just fit."""
    return jax.jvp(_expectations_in_logs, primals, tangents)


class _Forward(NamedTuple):
    odds: Float[Array, "T B K"]  # exp(scores)
    leaving: Float[Array, "T B K"]  # The weight of all paths into each tag of the next step,
    totals: Float[Array, "T B 1"]  # and of all paths so far. The next step is divided by this.
    log_normaliser: Float[Array, " B"]
    is_exact: Bool[Array, ""]


def _forward(chain: Chain) -> _Forward:
    odds, tiny = jnp.exp(chain.scores), float(jnp.finfo(chain.scores.dtype).tiny)
    # With a column of ones, the same product also gives the total.
    moves = jnp.pad(jnp.exp(chain.transitions), [(0, 0), (0, 1)], constant_values=1)

    def split(sums: Array) -> tuple[Array, Array]:
        return sums[..., :-1], jnp.maximum(sums[..., -1:], tiny)

    def step(sums: Array, odds: Array) -> tuple[Array, Array]:
        return (_einsum("bi,ij->bj", jnp.divide(*split(sums)) * odds, moves),) * 2

    first = jnp.pad(_per_tag(chain, 1), [(0, 0), (0, 1)], constant_values=1)
    leaving, totals = split(lax.scan(step, first, odds)[1])
    # Underflow loses terms below `tiny`. That is harmless while every sum of them is far above it.
    needed = jnp.where(chain.moves_on[..., None], leaving, totals)
    is_exact = _all((needed >= tiny ** (2 / 3)) | ~chain.live[..., None])
    logs = zero_unless(chain.live, jnp.log(totals[..., 0]))
    return _Forward(odds, leaving, totals, logs.sum(0), is_exact)


@custom_vmap
def _all(flags: Array) -> Bool[Array, ""]:
    return flags.all()


@_all.def_vmap
def _all_members(size: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    """One answer for all, since `cond` on a mapped flag would run both ways."""
    return _all(flags), False


def _backward(chain: Chain, forward: _Forward) -> Expectations:
    moves = jnp.exp(chain.transitions)
    odds = zero_unless(chain.live[..., None], forward.odds / forward.totals)

    def step(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        odds, moves_on = step
        return (odds * jnp.where(moves_on[:, None], _einsum("bj,ij->bi", later, moves), 1),) * 2

    _, beta = lax.scan(step, _per_tag(chain, 0), (odds, chain.moves_on), reverse=True)
    shift = [(1, -1, 0), (0, 0, 0), (0, 0, 0)]
    arriving = lax.pad(forward.leaving / forward.totals, jnp.ones((), odds.dtype), shift)
    pairs = _einsum("tbi,tbj->bij", arriving * odds, _next(beta))
    return Expectations(forward.log_normaliser, arriving * beta, pairs * moves[None])


def _in_logs(chain: Chain) -> Array:
    """`transitions` may have a batch axis here."""
    transitions = lax.broadcast_to_rank(chain.transitions, 3)

    @jax.checkpoint  # Else a gradient would store T × B × K × K numbers.
    def step(arriving: Array, scores: Array) -> tuple[Array, Array]:
        total = _logsumexp(arriving + scores, -1)
        alpha = arriving + scores - zero_unless(total != -jnp.inf, total)[:, None]
        return _logsumexp(alpha[:, :, None] + transitions, 1), total

    return zero_unless(chain.live, lax.scan(step, _per_tag(chain, 0), chain.scores)[1]).sum(0)


def _expectations_in_logs(chain: Chain) -> Expectations:
    for_each = chain.transitions[None] + _per_tag(chain, 0)[:, None]
    logs, pull = jax.vjp(lambda x, y: _in_logs(Chain(x, y, chain.live)), chain.scores, for_each)
    return Expectations(logs, *pull((logs != -jnp.inf).astype(logs.dtype)))


def _logsumexp(x: Array, axis: int) -> Array:
    """Where all is -inf, JAX's own has a gradient of NaN, and this has 0."""
    top = _finite_max(x, axis)
    total = jnp.exp(x - top).sum(axis)
    is_zero = total == 0
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, total)) + top.squeeze(axis))


def _finite_max(x: Array, axis: int | None) -> Array:
    top = lax.stop_gradient(x).max(axis, keepdims=True)
    return zero_unless(jnp.isfinite(top), top)


def _per_tag(chain: Chain, value: float) -> Float[Array, "B K"]:
    """Made from the scores, so that it is sharded as they are."""
    return jnp.full_like(chain.scores[0], value)


def _next(x: Array) -> Array:
    """Each step's successor, and zero after the last."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(-1, 1, 0)] + [(0, 0, 0)] * (x.ndim - 1))
