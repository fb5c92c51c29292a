"""Beam search."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from cells.checks import Unmet, check_count, naming_errors
from nnlib.decoding.constraints import constrained
from nnlib.decoding.problem import Hypotheses, Problem, Step, checked_problem
from nnlib.ops.numerics import nan_where

# Tokens that `_best_extensions` rules in or out together.
_BLOCK = 64


@naming_errors
def beam_search(
    step: Step,
    state: PyTree,
    *,
    context: PyTree = None,
    bos: ArrayLike,
    eos: int | None,
    beams: int,
    max_length: int,
    min_length: int = 0,
    no_repeat_ngram: int | None = None,
    length_penalty: float | Float[Array, ""] = 0.0,
) -> Hypotheses:
    """The `beams` best continuations found for each sequence, best first.

        score = log probability / (tokens, with eos) ** length_penalty

    `step(tokens, state, context)` returns `(logits, state)`, and its first tokens are `bos`. It is
    written for the batch and mapped over the beams, which each have their own `state` and share
    `context`.

    A hypothesis ends when `eos` is among a step's `beams` best extensions, or at `max_length`. The
    search stops as soon as no open hypothesis could displace an ended one. `tokens` is
    `[batch, beams, max_length]`; beams that no hypothesis fills have score -inf and length 0.

    `min_length` holds `eos` back for that many tokens, and `no_repeat_ngram=n` lets no n tokens in
    a row occur twice. Neither changes a text's score.

    >>> table = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.4, 0.3, 0.3], [1.0, 0.0, 0.0]]))
    >>> def bigram(tokens, state, table):
    ...     return table[tokens], state
    >>> found = nn.beam_search(bigram, None, context=table, bos=[0], eos=0, beams=2, max_length=3)
    >>> print(found.tokens[0].tolist(), [f"{p:.2f}" for p in jnp.exp(found.scores[0])])
    [[2, 0, 0], [1, 0, 0]] ['0.40', '0.24']
    """
    check_count("beams", beams)
    if jnp.shape(length_penalty) or not (
        isinstance(length_penalty, jax.Array) or math.isfinite(length_penalty)
    ):
        raise Unmet("one finite length_penalty", length_penalty)
    problem = checked_problem(
        step, state, context, bos, eos, max_length, min_length, no_repeat_ngram
    )
    return _search(problem, length_penalty, int(beams))


class _Links(NamedTuple):
    """Hypotheses as their last token and the open beam that it extends."""

    token: Int[Array, "*time batch beams"]
    parent: Int[Array, "*time batch beams"]


class _Ended(NamedTuple):
    scores: Float[Array, "batch beams"]
    time: Int[Array, "batch beams"]
    links: _Links


class _Progress(NamedTuple):
    time: Int[Array, ""]
    last: Int[Array, "batch beams"]
    state: PyTree
    log_probabilities: Float[Array, "batch beams"]
    history: _Links
    texts: Int[Array, "batch beams max_length"] | None  # Only where n-grams must be found in them.
    ended: _Ended
    met_nan: Bool[Array, " batch"]


@functools.partial(jax.jit, static_argnames="beams")
def _search(problem: Problem, length_penalty: Array, beams: int) -> Hypotheses:
    # Scalars in the state, such as a position, are the same for all beams.
    axes = jax.tree.map(lambda leaf: 1 if leaf.ndim else None, problem.state)
    # The logits stay beams first, as vmap tends to leave them, because they are costly to move.
    advance = jax.vmap(problem.advance, in_axes=(1, axes), out_axes=(0, axes))

    def divisor(length: ArrayLike) -> Array:
        base, power = (jnp.asarray(x, problem.score_dtype) for x in (length, length_penalty))
        return base**power

    def can_improve(now: _Progress) -> Array:
        # Log probabilities only fall, so the largest divisor still to come bounds a score.
        largest = jnp.maximum(divisor(now.time + 1), divisor(problem.max_length))
        hopeful = now.log_probabilities[:, 0] / largest > now.ended.scores[:, -1]
        return (now.time < problem.max_length) & (hopeful & ~now.met_nan).any()

    def extend(now: _Progress) -> _Progress:
        logits, state = advance(now.last, now.state)
        total = jax.nn.logsumexp(logits, axis=-1).T
        is_open = (now.log_probabilities > -jnp.inf) & (total != -jnp.inf)
        met_nan = now.met_nan | (is_open & ~jnp.isfinite(total)).any(axis=1)
        offsets = jnp.where(is_open, now.log_probabilities - total, -jnp.inf)
        texts = None if now.texts is None else now.texts.swapaxes(0, 1)
        logits = constrained(problem, logits, texts, now.time)
        # Each beam has one eos, so at least half of these stay open.
        sums, links = _best_extensions(logits, offsets, 2 * beams)

        ends = problem.is_eos(links.token) | (now.time + 1 == problem.max_length)
        scores = jnp.where(ends & (jnp.arange(2 * beams)[None] < beams), sums, -jnp.inf)
        times = problem.full(now.time, jnp.int32, 2 * beams)
        ending = _Ended(scores / divisor(now.time + 1), times, links)
        ended = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), now.ended, ending)
        ended = _take(ended, jax.lax.top_k(ended.scores, beams)[1])

        sums, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, sums), beams)
        links = _take(links, kept)
        history = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, now.time, axis=0),
            now.history,
            links,
        )
        state, texts = _take((state, now.texts), links.parent)
        if texts is not None:
            texts = jax.lax.dynamic_update_index_in_dim(texts, links.token, now.time, axis=2)
        return _Progress(now.time + 1, links.token, state, sums, history, texts, ended, met_nan)

    end = jax.lax.while_loop(can_improve, extend, _start(problem, beams))
    return _read_back(problem, end, jnp.isfinite(length_penalty))


def _start(problem: Problem, beams: int) -> _Progress:
    """One open beam, since copies of it would all find the same extensions."""
    zeros = problem.full(0, jnp.int32, beams)
    impossible = problem.full(-jnp.inf, problem.score_dtype, beams)
    blank = jnp.broadcast_to(zeros, (problem.max_length, *zeros.shape))
    return _Progress(
        time=jnp.int32(0),
        last=zeros + problem.first_tokens()[:, None],
        state=jax.tree.map(
            lambda leaf: jnp.repeat(leaf[:, None], beams, axis=1) if leaf.ndim else leaf,
            problem.state,
        ),
        log_probabilities=jnp.where(jnp.arange(beams)[None] == 0, 0, impossible),
        history=_Links(blank, blank),
        texts=jnp.moveaxis(blank, 0, 2) if problem.no_repeat_ngram else None,
        ended=_Ended(impossible, zeros, _Links(zeros, zeros)),
        met_nan=problem.full(False, bool),
    )


def _best_extensions(
    logits: Float[Array, "beams batch vocab"], offsets: Float[Array, "batch beams"], count: int
) -> tuple[Float[Array, "batch count"], _Links]:
    """The `count` largest of `logits + offsets`, over all beams.

    They lie in the `count` blocks with the largest maxima. A maximum is much cheaper than
    `top_k`, which then sees only those blocks.
    """
    beams, batch, vocabulary = logits.shape
    # Two blocks a beam, so that even a tiny vocabulary has `count` of them.
    per_beam = max(2, -(-vocabulary // _BLOCK))
    padding = ((0, 0), (0, 0), (0, per_beam * _BLOCK - vocabulary))
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf)
    blocks = blocks.reshape(beams, batch, per_beam, _BLOCK)

    def add(logits: Array, offsets: Array) -> Array:
        # What the model makes of a closed beam, even NaN, must not count.
        return jnp.where(offsets[..., None] > -jnp.inf, logits + offsets[..., None], -jnp.inf)

    maxima = add(blocks.max(axis=-1).swapaxes(0, 1), offsets)
    _, chosen = jax.lax.top_k(maxima.reshape(batch, beams * per_beam), count)
    parent, block = jnp.divmod(chosen, per_beam)
    pick = jax.vmap(lambda blocks, parent, block: blocks[parent, block], in_axes=(1, 0, 0))
    candidates = add(pick(blocks, parent, block), _take(offsets, parent))
    sums, places = jax.lax.top_k(candidates.reshape(batch, count * _BLOCK), count)
    parent, block = _take((parent, block), places // _BLOCK)
    return sums, _Links(jnp.minimum(block * _BLOCK + places % _BLOCK, vocabulary - 1), parent)


def _read_back(problem: Problem, end: _Progress, valid: Bool[Array, ""]) -> Hypotheses:
    """Follow the ended hypotheses' links to the start. Copying texts each step is quadratic."""
    ended = end.ended
    found = ended.scores > -jnp.inf
    lengths = jnp.where(
        found, ended.time + 1 - problem.is_eos(ended.links.token).astype(jnp.int32), 0
    )

    def step_back(steps: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, beam = carry
        time = end.time - 1 - steps
        links = _take(jax.tree.map(lambda part: part[time], end.history), beam)
        token, beam = jax.tree.map(
            functools.partial(jnp.where, time == ended.time), ended.links, links
        )
        token = jnp.where(time < lengths, token, problem.filler)
        return jax.lax.dynamic_update_index_in_dim(tokens, token, time, axis=2), beam

    blank = problem.full(problem.filler, jnp.int32, found.shape[1], problem.max_length)
    tokens, _ = jax.lax.fori_loop(jnp.int32(0), end.time, step_back, (blank, ended.links.parent))
    scores = nan_where(~valid | end.met_nan[:, None], ended.scores)
    return Hypotheses(tokens, lengths, scores)


def _take(tree: PyTree, indices: Int[Array, "batch count"]) -> PyTree:
    """`leaf[b, indices[b]]` for each sequence `b` and each leaf that is not a scalar."""
    take = jax.vmap(lambda rows, indices: rows.at[indices].get(mode="promise_in_bounds"))
    return jax.tree.map(lambda leaf: take(leaf, indices) if leaf.ndim else leaf, tree)
