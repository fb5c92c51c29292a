"""The linear-chain conditional random field."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from cells.checks import Unmet, check_shape, describe, naming_errors
from cells.masking import zero_unless
from cells.precision import wide_dtype
from cells.transforms.sharding import batch_parallel, vary_together
from nnlib.labelling import chain as chains
from nnlib.labelling.chain import Chain
from nnlib.labelling.packing import from_front, to_front
from nnlib.layers.layer import Initializer, Layer, as_input, check_init, check_single, draw
from nnlib.layers.padding import as_labels, check_padding, live_steps
from nnlib.layers.sequences import merge_batch
from nnlib.ops.numerics import nan_where
from nnlib.pointwise.rows import keep_rows

Results = tuple[Any, Any]  # An array or None for each step, and one for each sequence.
Method = Callable[..., Results]


def _small_uniform(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jax.random.uniform(key, shape, dtype, -0.1, 0.1)


class CRF(Layer):
    """A distribution over a sequence's tags, given each step's scores (Lafferty et al., 2001).

        score(y) = start[y[0]] + Σ scores[t, y[t]] + Σ transitions[y[t - 1], y[t]] + end[y[-1]]
        p(y) = exp(score(y)) / Σ exp(score(any y))

    -inf forbids a tag or a transition. Steps that `lengths` or `mask` mark as padding are left
    out, and may hold anything. Results are float32 or wider.

    >>> no_repeats = jnp.array([[-jnp.inf, 0.0], [0.0, -jnp.inf]])
    >>> crf = nn.CRF(transitions=no_repeats, start=jnp.zeros(2), end=jnp.zeros(2))
    >>> labels, score = crf.decode(jnp.array([[3.0, 0.0], [2.0, 1.0], [1.0, 0.0]]))
    >>> print(labels, score)
    [0 1 0] 5.0
    """

    transitions: Float[Array, "from to"]
    start: Float[Array, " tags"]
    end: Float[Array, " tags"]

    @classmethod
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        tags: int,
        *,
        init: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """By default all weights are uniform within ±0.1."""
        check_init(dtype, tags=tags)
        keys, init = jax.random.split(key, 3), init or _small_uniform
        start, end = (draw(init, key, (1, tags), dtype)[0] for key in keys[1:])
        return cls(transitions=draw(init, keys[0], (tags, tags), dtype), start=start, end=end)

    @naming_errors
    def loss(
        self,
        scores: Float[ArrayLike, "*batch T tags"],
        labels: Any,
        *,
        lengths: Any = None,
        mask: Any = None,
    ) -> Float[Array, " *batch"]:
        """-log p(labels) for each sequence: 0 if it is empty, and inf if they are forbidden."""
        scores, lengths, mask = self._check(scores, lengths, mask)
        labels = as_labels(labels, scores.shape[:-1], scores.shape[-1], lengths, mask)
        return _run(_loss, self, scores, lengths, mask, labels)[1]

    @naming_errors
    def decode(
        self, scores: Float[ArrayLike, "*batch T tags"], *, lengths: Any = None, mask: Any = None
    ) -> tuple[Int[Array, "*batch T"], Float[Array, " *batch"]]:
        """Viterbi's best labels, with 0 at padding, and their score: -inf if none is allowed."""
        return _run(_decode, self, *self._check(scores, lengths, mask))

    @naming_errors
    def marginals(
        self, scores: Float[ArrayLike, "*batch T tags"], *, lengths: Any = None, mask: Any = None
    ) -> Float[Array, "*batch T tags"]:
        """Each tag's probability at each step. It is 0 at padding, and if no path is allowed."""
        return _run(_marginals, self, *self._check(scores, lengths, mask))[0]

    def _check(self, scores: Any, lengths: Any, mask: Any) -> tuple[Array, Any, Any]:
        check_single(self.transitions, 2)
        tags = self.transitions.shape[0]
        check_shape("transitions", self.transitions, (tags, tags))
        check_shape("start", self.start, (tags,))
        check_shape("end", self.end, (tags,))
        scores = as_input("scores", scores, tags)
        if scores.ndim < 2:
            raise Unmet(f"scores of shape [..., time, {tags}]", describe(scores))
        return scores, *check_padding(scores.shape[:-1], lengths, mask)


def _loss(chain: Chain, labels: Array) -> tuple[None, Array]:
    chain = chain.centred()  # Then a small loss is not the difference of two large sums.
    total, own = chains.log_normaliser(chain), chains.path_score(chain, labels)
    return None, zero_unless(total != -jnp.inf, total) - own


def _decode(chain: Chain) -> tuple[Array, Array]:
    path = chains.best_path(lax.stop_gradient(chain))
    has_nan = jnp.isnan(chain.scores).any((0, 2)) | jnp.isnan(chain.transitions).any()
    return path, nan_where(has_nan, chains.path_score(chain, path))


def _marginals(chain: Chain) -> tuple[Array, None]:
    return chains.expectations(chain.centred()).tags, None


@partial(jax.jit, static_argnums=0)
@jax.named_scope("CRF")
def _run(
    method: Method, crf: CRF, scores: Array, lengths: Any, mask: Any, labels: Any = None
) -> Results:
    scores, live = live_steps(scores.astype(wide_dtype(scores)), lengths, mask)
    live = jnp.ones_like(scores[..., 0], bool) if live is None else live
    if labels is not None:
        is_bad = (labels.astype(int) < 0) | (labels.astype(int) >= scores.shape[-1])
        scores = nan_where(is_bad[..., None], scores)
        labels = jnp.where(live & ~is_bad, labels.astype(int), 0)
    run = partial(_on_live_steps, method, mask is not None)
    return batch_parallel(run, scores, 0, live.ndim - 1)(
        crf, zero_unless(live[..., None], scores), live, labels
    )


def _on_live_steps(
    method: Method, has_gaps: bool, crf: CRF, scores: Array, live: Array, labels: Array | None
) -> Results:
    """A chain has one batch axis, with time before it, and no gaps."""
    batch, steps = live.shape[:-1], live.shape[-1]

    def as_rows(x: Array) -> Array:
        rows = merge_batch(x, batch)
        # The loops take their shapes from a first step, so a batch with none gets a dead one.
        return jnp.pad(rows, [(0, 0), (0, int(steps == 0))] + [(0, 0)] * (rows.ndim - 2))

    def into_chain(x: Array) -> Array:
        return (to_front(as_rows(x), as_rows(live)) if has_gaps else as_rows(x)).swapaxes(0, 1)

    def out_of_chain(x: Array) -> Array:
        rows = from_front(x.swapaxes(0, 1), as_rows(live)) if has_gaps else x.swapaxes(0, 1)
        return keep_rows(live, rows[:, :steps].reshape(*live.shape, *x.shape[2:]))

    chain = _chain(crf, into_chain(scores), into_chain(live))
    by_step, whole = method(chain) if labels is None else method(chain, into_chain(labels))
    return jax.tree.map(out_of_chain, by_step), jax.tree.map(lambda x: x.reshape(batch), whole)


def _chain(crf: CRF, scores: Array, live: Array) -> Chain:
    """`start` and `end` join the scores of the first and the last live step."""
    transitions, start, end = (
        jnp.asarray(x, scores.dtype) for x in (crf.transitions, crf.start, crf.end)
    )
    chain = Chain(scores, transitions, live)
    is_first = lax.broadcasted_iota(int, live.shape, 0) == 0
    for weights, at in (start, is_first), (end, ~chain.moves_on):
        scores += zero_unless((live & at)[..., None], weights[None, None])
    return vary_together(chain._replace(scores=scores))
