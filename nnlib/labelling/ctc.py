"""Decoding for connectionist temporal classification. optax has the loss."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Int32

from cells.checks import Unmet, as_floating, check_count, describe, naming_errors
from cells.hashing import mix
from cells.precision import wide_dtype
from cells.transforms.sharding import batch_parallel
from nnlib.decoding import Hypotheses
from nnlib.labelling.packing import to_front
from nnlib.layers.padding import check_padding, live_steps
from nnlib.ops.numerics import nan_where


@naming_errors
def ctc_decode(
    logits: Float[ArrayLike, "*batch T classes"],
    *,
    lengths: Any = None,
    mask: Any = None,
    blank: int = 0,
    beams: int = 1,
) -> Hypotheses:
    """The likeliest texts, best first. A path gives its text once repeats merge and blanks go.

    One beam takes each frame's best class, and its score is that path's log probability. More make
    a prefix beam search, where a score is the log of the summed probability of a text's paths that
    the search has kept. `tokens` is `[*batch, beams, T]`, filled with `blank`. If fewer texts than
    `beams` are possible, the remaining beams have score -inf and length 0.

    >>> logits = jnp.log(jnp.array([[0.6, 0.4], [0.6, 0.4]]))
    >>> tokens, lengths, scores = nn.ctc_decode(logits, beams=2)
    >>> print(tokens.tolist(), lengths, [f"{p:.2f}" for p in jnp.exp(scores)])
    [[1, 0], [0, 0]] [1 0] ['0.64', '0.36']
    """
    logits = as_floating("logits", logits)
    if logits.ndim < 2 or logits.shape[-1] == 0:
        raise Unmet("logits of shape [..., time, classes]", describe(logits))
    check_count("blank", blank, 0, logits.shape[-1] - 1)
    check_count("beams", beams)
    padding = check_padding(logits.shape[:-1], lengths, mask)
    return _decode(logits, *padding, int(blank), int(beams))


@partial(jax.jit, static_argnums=(3, 4))
@jax.named_scope("ctc_decode")
def _decode(
    logits: Array, lengths: Array | None, mask: Array | None, blank: int, beams: int
) -> Hypotheses:
    logits, live = live_steps(lax.stop_gradient(logits).astype(wide_dtype(logits)), lengths, mask)
    live = jnp.ones_like(logits[..., 0], bool) if live is None else live
    decode = partial(_decode_one, blank, beams, has_gaps=mask is not None)
    for _ in logits.shape[:-2]:
        decode = jax.vmap(decode)
    placed = batch_parallel(lambda *given: (None, decode(*given)), logits, 0, logits.ndim - 2)
    return placed(logits, live)[1]


def _decode_one(blank: int, beams: int, logits: Array, live: Array, has_gaps: bool) -> Hypotheses:
    if has_gaps:  # A repeat merges across dead frames, as it would not across blanks.
        logits, live = (to_front(x[None], live[None])[0] for x in (logits, live))
    only_blank = jnp.where(jnp.arange(logits.shape[1]) == blank, 0, -jnp.inf).astype(logits.dtype)
    frames = jax.nn.log_softmax(jnp.where(live[:, None], logits, only_blank[None]))
    is_nan = jnp.isnan(frames)
    frames = jnp.where(is_nan, only_blank[None], frames)
    emitted, scores = _best_path(frames, blank) if beams == 1 else _search(frames, blank, beams)
    is_token = (emitted != blank) & (scores > -jnp.inf)[:, None]
    lengths = is_token.sum(1, dtype=jnp.int32)
    return Hypotheses(to_front(emitted, is_token, blank), lengths, nan_where(is_nan.any(), scores))


def _best_path(frames: Array, blank: int) -> tuple[Array, Array]:
    """The token that each frame adds, or `blank`, and the score, for one beam."""
    best = jnp.argmax(frames, 1).astype(jnp.int32)
    is_repeat = best == jnp.pad(best, (1, 0), constant_values=blank)[:-1]
    return jnp.where(is_repeat, blank, best)[None], frames.max(1).sum()[None]


class _Prefixes(NamedTuple):
    """A prefix is known by a hash of 64 bits. Comparing texts would make the search quadratic."""

    hash: Int32[Array, "beams 2"]
    parent_hash: Int32[Array, "beams 2"]  # Of the prefix without its last token.
    last: Int32[Array, " beams"]  # `blank` if it is empty.
    # The log probabilities of its paths that end in a blank, and in its last token.
    after_blank: Float[Array, " beams"]
    after_token: Float[Array, " beams"]

    @property
    def score(self) -> Array:
        return _log_add(self.after_blank, self.after_token)


def _search(frames: Array, blank: int, beams: int) -> tuple[Array, Array]:
    """Like `_best_path`, for each beam."""
    # Only the repeat of its last token is weighed differently, so no beam needs more of them.
    _, likeliest = lax.top_k(frames.at[:, blank].set(-jnp.inf), min(beams + 1, frames.shape[1]))
    # These follow from the frames, so that they vary over the same mesh axes.
    zeros = jnp.broadcast_to(jnp.zeros_like(frames).sum(), beams)
    integers, impossible = zeros.astype(jnp.int32), zeros - jnp.inf
    hashes = integers[:, None] + jnp.array([[1, 2]], jnp.int32)
    empty = _Prefixes(hashes, 0 * hashes, integers + blank, impossible.at[0].set(0), impossible)
    found, links = lax.scan(partial(_extend, blank), empty, (frames, likeliest))

    def back(beam: Array, link: tuple[Array, Array]) -> tuple[Array, Array]:
        return link[0][beam], link[1][beam]

    _, emitted = lax.scan(back, integers + jnp.arange(beams, dtype=jnp.int32), links, reverse=True)
    return emitted.T, found.score


def _extend(
    blank: int, old: _Prefixes, step: tuple[Array, Int[Array, " tokens"]]
) -> tuple[_Prefixes, tuple[Array, Array]]:
    """The best prefixes after one more frame, each one's old beam, and the token that it gained."""
    (frame, tokens), beams, score = step, old.last.shape[0], old.score

    def extended_by(tokens: Array) -> Array:
        """[beams, tokens]. A token follows itself only after a blank."""
        before = jnp.where(
            old.last[:, None] == tokens[None], old.after_blank[:, None], score[:, None]
        )
        return jnp.where(tokens[None] == blank, -jnp.inf, before + frame[tokens][None])

    # An extension that is among the beams already adds its paths to that beam's.
    is_parent = (old.hash[:, None] == old.parent_hash[None]).all(-1) & (score > -jnp.inf)[None]
    merged = jnp.where(is_parent, extended_by(old.last), -jnp.inf).max(0)
    is_merged = (is_parent[:, :, None] & (old.last[:, None] == tokens[None])[None]).any(1)
    staying = old._replace(
        after_blank=score + frame[blank],
        after_token=_log_add(old.after_token + frame[old.last], merged),
    )
    growing = jnp.where(is_merged, -jnp.inf, extended_by(tokens)).ravel()

    scores, chosen = lax.top_k(jnp.concatenate([staying.score, growing]), beams)
    grows, (parent, place) = chosen >= beams, jnp.divmod(chosen - beams, len(tokens))
    parent, token = jnp.where(grows, parent, chosen), jnp.where(grows, tokens[place], blank)
    kept = jax.tree.map(lambda part: part[parent], staying)
    grown = _Prefixes(
        mix(mix(kept.hash) + token[:, None]),
        kept.hash,
        token,
        jnp.full_like(scores, -jnp.inf),
        scores,
    )
    new = jax.tree.map(lambda a, b: jax.vmap(jnp.where)(grows, a, b), grown, kept)
    return new, (parent, token)


def _log_add(a: Array, b: Array) -> Array:
    """`jnp.logaddexp` of two -inf makes a NaN on the way, which alarms `jax_debug_nans`."""
    top = jnp.maximum(a, b)
    return top + jnp.log1p(jnp.exp(jnp.minimum(a, b) - jnp.where(top == -jnp.inf, 0, top)))
