"""Attention over a padded memory."""

from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from cells.checks import Unmet, describe, naming_errors
from cells.masking import zero_unless
from cells.precision import for_platform, wide_dtype
from cells.transforms.sharding import is_partitioned
from nnlib.layers.layer import (
    Initializer,
    Layer,
    as_input,
    check_init,
    check_single,
    draw,
    for_each_row,
    setting,
    uniform,
)
from nnlib.layers.padding import ArrayOrList, check_padding, live_steps

FLOATS_IN_CACHE = 1 << 18  # About so many fit in a core's.


class Source(NamedTuple):
    """A memory made ready for many queries. Its dead positions hold no trace of the padding."""

    keys: Float[Array, "*batch positions hidden"]
    values: Float[Array, "*batch positions memory"]
    mask: Bool[Array, "*batch positions"]


class Attention(Layer):
    """A weighted mean of the memory's live positions.

        additive:  score = tanh(query @ query_weight + memory @ key_weight + bias) @ score_weight
        dot:       score = (memory @ key_weight) @ query / sqrt(query_size)
        weights = softmax(score),  context = weights @ memory

    The first is from Bahdanau et al. (2015); the second is the "general" form of Luong et al.
    (2015), scaled. Where no position is live, the weights and the context are zero.

    >>> attention = nn.Attention.init(jax.random.key(0), 3, 2)
    >>> memory = jnp.array([[1.0, 2.0], [jnp.nan, jnp.nan]])
    >>> context, weights = attention(jnp.ones(3), memory, lengths=1)
    >>> print(context, weights)
    [1. 2.] [1. 0.]
    """

    key_weight: Float[Array, "memory hidden"]
    query_weight: Float[Array, "query hidden"] | None = None
    bias: Float[Array, " hidden"] | None = None
    score_weight: Float[Array, " hidden"] | None = None
    kind: Literal["additive", "dot"] = setting()

    @naming_errors
    def __post_init__(self) -> None:
        if self.kind not in ("additive", "dot"):
            raise Unmet("kind to be 'additive' or 'dot'", repr(self.kind))

    @classmethod
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        query_size: int,
        memory_size: int,
        *,
        kind: Literal["additive", "dot"] = "additive",
        hidden_size: int | None = None,
        init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Draw the weights, by default uniformly within ±1/√(the width that each reads).

        Args:
            hidden_size: The width in which queries meet keys; by default `query_size`, which is
                the only one for `kind="dot"`.
        """
        hidden = query_size if hidden_size is None else hidden_size
        check_init(dtype, query_size=query_size, memory_size=memory_size, hidden_size=hidden)
        if kind == "dot" and hidden != query_size:
            raise Unmet(f"hidden_size to be the query_size, {query_size}, for kind 'dot'", hidden)
        keys = jax.random.split(key, 4)
        key_weight = draw(init or uniform(memory_size), keys[0], (memory_size, hidden), dtype)
        if kind == "dot":
            return cls(key_weight=key_weight, kind=kind)
        return cls(
            key_weight=key_weight,
            query_weight=draw(init or uniform(query_size), keys[1], (query_size, hidden), dtype),
            bias=draw(bias_init or uniform(memory_size), keys[2], (hidden,), dtype),
            score_weight=draw(init or uniform(hidden), keys[3], (hidden, 1), dtype)[:, 0],
            kind=kind,
        )

    @property
    def query_size(self) -> int:
        return (
            self.key_weight.shape[-1] if self.query_weight is None else self.query_weight.shape[-2]
        )

    @property
    def memory_size(self) -> int:
        return self.key_weight.shape[-2]

    @naming_errors
    def prepare(
        self,
        memory: Float[ArrayLike, "*batch positions memory"],
        lengths: ArrayOrList = None,
        *,
        mask: ArrayOrList = None,
    ) -> Source:
        """Do once what all queries share. `lengths [B]` or `mask [B, S]` marks live positions."""
        check_single(self.key_weight, 2)
        memory = as_input("memory", memory, self.memory_size)
        if memory.ndim < 2:
            raise Unmet(f"memory of shape [..., positions, {self.memory_size}]", describe(memory))
        counts, flags = check_padding(memory.shape[:-1], lengths, mask)
        # An additive mask of 0 and -inf, which attention often gets, would be read backwards.
        if flags is not None and jnp.issubdtype(flags.dtype, jnp.floating):
            raise Unmet("mask to be boolean", describe(flags), TypeError)
        return _prepare(self, memory, counts, flags)

    @naming_errors
    def __call__(
        self,
        query: Float[ArrayLike, "*batch query"],
        memory: Float[ArrayLike, "*batch positions memory"] | Source,
        *,
        lengths: ArrayOrList = None,
        mask: ArrayOrList = None,
    ) -> tuple[Float[Array, "*batch memory"], Float[Array, "*batch positions"]]:
        """The context and the weights, for `query [B, Q]` or for many, `[B, T, Q]`.

        `memory` is `[B, S, M]`, whose live positions `lengths [B]` or a boolean `mask [B, S]`
        marks. Or it is what `prepare` made of those.
        """
        if not isinstance(memory, Source):
            memory = self.prepare(memory, lengths, mask=mask)
        elif lengths is not None or mask is not None:
            raise Unmet("lengths or mask to go to prepare", "them beside a Source")
        query = as_input("query", query, self.query_size)
        batch = self.batch_of(memory)
        if query.shape[: len(batch)] != batch or query.ndim - len(batch) not in (1, 2):
            raise Unmet(
                f"query of shape {[*batch, self.query_size]}, or with an axis of queries before "
                f"the last, for memory {describe(memory.values)}",
                describe(query),
            )
        return _call(self, query, memory)

    def batch_of(self, source: Source) -> tuple[int, ...]:
        """The batch shape of `source`, which must come from this layer's `prepare`."""
        check_single(self.key_weight, 2)
        if not isinstance(source, Source):
            raise Unmet("a source from prepare(memory)", describe(source), TypeError)
        widths = source.values.shape[-1], source.keys.shape[-1]
        if widths != self.key_weight.shape:
            raise Unmet(
                f"a source with values and keys of widths {self.key_weight.shape}, as this "
                "layer's prepare makes them",
                widths,
            )
        return source.mask.shape[:-1]

    def weigh(
        self, projected: Float[Array, "*batch queries hidden"], source: Source
    ) -> Float[Array, "*batch queries positions"]:
        """The weights, in float32 or wider, for queries that have met `query_weight` already."""
        wide = wide_dtype(projected.dtype)
        keys = source.keys.astype(projected.dtype)
        if self.kind == "dot":
            scores = jnp.einsum("...qh,...sh->...qs", projected, keys, preferred_element_type=wide)
            scores = scores * self.query_size**-0.5
        else:
            score_weight = jnp.asarray(self.score_weight, wide)
            scores = for_platform(_additive_scores, projected, keys, score_weight)
        live = source.mask[..., None, :]
        # A finite floor, unlike -inf, leaves no NaN when every position is dead.
        return jnp.where(live, jax.nn.softmax(jnp.where(live, scores, jnp.finfo(wide).min)), 0)


def _additive_scores(platform: str, queries: Array, keys: Array, score_weight: Array) -> Array:
    """The backward pass recomputes the tanh, so queries × positions × hidden are never stored."""

    @jax.checkpoint
    def scores(queries: Array) -> Array:
        hidden = jnp.tanh(queries[..., None, :] + keys[..., None, :, :]).astype(score_weight.dtype)
        if platform == "cpu":
            return hidden @ score_weight
        return jnp.sum(hidden * for_each_row(score_weight, hidden), axis=-1)  # One fused kernel.

    count = queries.shape[-2]
    is_known = not jax.export.is_symbolic_dim(count * keys.size)
    if (
        platform != "cpu"
        or not is_known
        or is_partitioned(queries)
        or count == 1
        or count * keys.size < FLOATS_IN_CACHE
    ):
        return scores(queries)
    # XLA on a CPU does store them, so it gets as many queries at a time as fit in a cache.
    by_query = lax.map(
        lambda query: scores(query[..., None, :])[..., 0, :],
        jnp.moveaxis(queries, -2, 0),
        batch_size=max(1, FLOATS_IN_CACHE // keys.size),
    )
    return jnp.moveaxis(by_query, 0, -2)


@jax.jit
def _prepare(layer: Attention, memory: Array, lengths: Array | None, mask: Array | None) -> Source:
    memory, live = live_steps(memory, lengths, mask)
    live = jnp.ones(memory.shape[:-1], bool) if live is None else live
    values = zero_unless(live[..., None], memory)
    keys = values @ jnp.asarray(layer.key_weight, values.dtype)
    if layer.bias is not None:
        keys = keys + for_each_row(layer.bias, keys)
    return Source(keys, values, live)


@jax.jit
@jax.named_scope("Attention")
def _call(layer: Attention, query: Array, source: Source) -> tuple[Array, Array]:
    single = query.ndim == source.mask.ndim
    projected = query[..., None, :] if single else query
    if layer.query_weight is not None:
        projected = projected @ jnp.asarray(layer.query_weight, query.dtype)
    weights = layer.weigh(projected, source).astype(query.dtype)
    context = weights @ source.values.astype(query.dtype)
    return (context[..., 0, :], weights[..., 0, :]) if single else (context, weights)
