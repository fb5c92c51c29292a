"""Drawing one continuation for each sequence of a batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from cells.checks import Unmet, check_count, naming_errors
from nnlib.decoding.constraints import constrained
from nnlib.decoding.problem import Hypotheses, Problem, Step, checked_problem
from nnlib.ops.numerics import nan_where


@naming_errors
def sample(
    step: Step,
    state: PyTree,
    *,
    key: PRNGKeyArray | None,
    context: PyTree = None,
    bos: ArrayLike,
    eos: int | None,
    max_length: int,
    min_length: int = 0,
    no_repeat_ngram: int | None = None,
    temperature: float | Float[Array, ""] = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Hypotheses:
    """Draw each token from softmax(logits / temperature), until every sequence has drawn `eos`.

    `step(tokens, state, context)` returns `(logits, state)`. Its first tokens are `bos`, and
    `context` holds arrays that do not change. With `eos=None` every text has `max_length` tokens.

    Where `temperature` is 0 or `key` is None, the likeliest token is taken. `top_k` keeps that many
    tokens, and `top_p` then keeps the fewest whose probabilities reach it; both keep ties.

    `min_length` holds `eos` back for that many tokens, and `no_repeat_ngram=n` lets no n tokens in
    a row occur twice. If they rule out every token, the text ends with a score of -inf. Otherwise
    a score is the model's own log probability of the tokens and `eos`, whatever the settings are.

    >>> def count(tokens, state, context):
    ...     return 100 * jax.nn.one_hot(tokens + 1, 5), state
    >>> key, bos = jax.random.key(0), jnp.array([0, 2])
    >>> tokens, lengths, _ = nn.sample(count, None, key=key, bos=bos, eos=4, max_length=5)
    >>> tokens.tolist(), lengths.tolist()
    ([[1, 2, 3, 4, 4], [3, 4, 4, 4, 4]], [3, 1])
    """
    if jnp.shape(temperature) or not (isinstance(temperature, jax.Array) or temperature >= 0):
        raise Unmet("one temperature of 0 or more", temperature)
    if top_k is not None:
        check_count("top_k", top_k)
    if top_p is not None and not 0 < top_p <= 1:
        raise Unmet("top_p above 0 and at most 1", top_p)
    problem = checked_problem(
        step, state, context, bos, eos, max_length, min_length, no_repeat_ngram
    )
    return _sample(problem, key, temperature, top_k, top_p)


class _Progress(NamedTuple):
    time: Int[Array, ""]
    last: Int[Array, " batch"]
    state: PyTree
    live: Bool[Array, " batch"]
    drawn: Hypotheses


@functools.partial(jax.jit, static_argnames=("top_k", "top_p"))
def _sample(
    problem: Problem,
    key: PRNGKeyArray | None,
    temperature: Array,
    top_k: int | None,
    top_p: float | None,
) -> Hypotheses:
    def tempered(logits: Array) -> Array:
        possible = logits != -jnp.inf
        divisor = jnp.asarray(temperature, logits.dtype)
        return jnp.where(possible, jnp.where(possible, logits, 0) / divisor, -jnp.inf)

    def choose(logits: Array, time: Array) -> Array:
        def likeliest() -> Array:
            return jnp.argmax(logits, axis=-1)

        def draw(key: PRNGKeyArray) -> Array:
            # With the largest at 0, a tiny temperature cannot overflow.
            shifted = logits - logits.max(axis=-1, keepdims=True)
            ruled_out = shifted < _least_kept(shifted, tempered, top_k, top_p)
            return jax.random.categorical(key, jnp.where(ruled_out, -jnp.inf, tempered(shifted)))

        if key is None:
            return likeliest()
        return jax.lax.cond(temperature > 0, lambda: draw(jax.random.fold_in(key, time)), likeliest)

    def extend(now: _Progress) -> _Progress:
        logits, state = problem.advance(now.last, now.state)
        allowed = constrained(problem, logits, now.drawn.tokens, now.time)
        live = now.live
        if allowed is not logits:
            live &= ~(allowed == -jnp.inf).all(axis=-1)
        token = jnp.where(live, choose(allowed, now.time), problem.filler).astype(jnp.int32)
        score = jax.vmap(lambda row, token: row[token])(jax.nn.log_softmax(logits), token)
        score = jnp.where(live | jnp.isnan(score), score, -jnp.inf)
        live &= ~problem.is_eos(token)
        drawn = Hypotheses(
            jax.lax.dynamic_update_index_in_dim(now.drawn.tokens, token, now.time, axis=1),
            now.drawn.lengths + live.astype(jnp.int32),
            now.drawn.scores + jnp.where(now.live, score, 0),
        )
        return _Progress(now.time + 1, token, state, live, drawn)

    nothing = Hypotheses(
        problem.full(problem.filler, jnp.int32, problem.max_length),
        problem.full(0, jnp.int32),
        problem.full(nan_where(~jnp.greater_equal(temperature, 0), 0.0), problem.score_dtype),
    )
    live = problem.full(True, bool)
    start = _Progress(jnp.int32(0), problem.first_tokens(), problem.state, live, nothing)
    end = jax.lax.while_loop(
        lambda now: (now.time < problem.max_length) & now.live.any(), extend, start
    )
    return end.drawn


def _least_kept(
    logits: Float[Array, "batch vocab"],
    tempered: Callable[[Array], Array],
    top_k: int | None,
    top_p: float | None,
) -> Array | float:
    """The least logit that `top_k` and `top_p` keep. A high temperature would make them all tie."""
    if top_k is None and top_p is None:
        return -jnp.inf
    vocabulary = logits.shape[-1]
    best, _ = jax.lax.top_k(logits, min(top_k or vocabulary, vocabulary))
    if top_p is not None and top_p < 1:
        probabilities = jax.nn.softmax(tempered(best))
        before = jnp.cumsum(probabilities, axis=-1) - probabilities
        best = jnp.where(before < top_p, best, best[:, :1])
    return best.min(axis=-1, keepdims=True)
