"""Attention over a padded memory."""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from nnlib.layers.layer import Initializer, Layer, as_input, check_init, describe, setting, uniform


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

    @classmethod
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
        """`hidden_size` is the width in which queries meet keys, by default `query_size`."""
        hidden = query_size if hidden_size is None else hidden_size
        check_init(
            "Attention", dtype, query_size=query_size, memory_size=memory_size, hidden_size=hidden
        )
        if kind not in ("additive", "dot"):
            raise ValueError(f"Attention needs kind to be 'additive' or 'dot', but got {kind!r}.")
        if kind == "dot" and hidden != query_size:
            raise ValueError(
                f"Attention of kind 'dot' needs hidden_size to be the query_size, {query_size}, "
                f"but got {hidden}."
            )
        keys = jax.random.split(key, 4)
        key_weight = (init or uniform(memory_size))(keys[0], (memory_size, hidden), dtype)
        if kind == "dot":
            return cls(key_weight=key_weight, kind=kind)
        return cls(
            key_weight=key_weight,
            query_weight=(init or uniform(query_size))(keys[1], (query_size, hidden), dtype),
            bias=(bias_init or uniform(memory_size))(keys[2], (hidden,), dtype),
            score_weight=(init or uniform(hidden))(keys[3], (hidden, 1), dtype)[:, 0],
            kind=kind,
        )

    @property
    def query_size(self) -> int:
        return self.key_weight.shape[1] if self.query_weight is None else self.query_weight.shape[0]

    @property
    def memory_size(self) -> int:
        return self.key_weight.shape[0]

    def prepare(
        self,
        memory: Float[ArrayLike, "*batch positions memory"],
        lengths: Any = None,
        *,
        mask: Any = None,
    ) -> Source:
        """Do once what all queries share. `lengths [B]` or `mask [B, S]` marks live positions."""
        memory = as_input("Attention", "memory", memory, self.memory_size)
        if memory.ndim < 2:
            raise ValueError(
                f"Attention needs memory of shape [..., positions, {self.memory_size}], "
                f"but got {describe(memory)}."
            )
        return _prepare(self, memory, *check_padding("Attention", memory.shape[:-1], lengths, mask))

    def __call__(
        self,
        query: Float[ArrayLike, "*batch query"],
        memory: Float[ArrayLike, "*batch positions memory"] | Source,
        *,
        lengths: Any = None,
        mask: Any = None,
    ) -> tuple[Float[Array, "*batch memory"], Float[Array, "*batch positions"]]:
        """The context and the weights, for `query [B, Q]` or for many, `[B, T, Q]`."""
        if not isinstance(memory, Source):
            memory = self.prepare(memory, lengths, mask=mask)
        elif lengths is not None or mask is not None:
            raise ValueError("Attention got lengths or mask beside a Source; give them to prepare.")
        query = as_input("Attention", "query", query, self.query_size)
        batch = self.batch_of(memory)
        if query.shape[: len(batch)] != batch or query.ndim - len(batch) not in (1, 2):
            raise ValueError(
                f"Attention needs query of shape {[*batch, self.query_size]}, or with an axis of "
                f"queries before the last, for memory {describe(memory.values)}, "
                f"but got {describe(query)}."
            )
        return _call(self, query, memory)

    def batch_of(self, source: Source) -> tuple[int, ...]:
        """The batch shape of `source`, which must come from this layer's `prepare`."""
        if not isinstance(source, Source):
            raise TypeError(f"source must come from prepare(memory), but is {describe(source)}.")
        widths = source.values.shape[-1], source.keys.shape[-1]
        if widths != self.key_weight.shape:
            raise ValueError(
                f"source must have values and keys of widths {self.key_weight.shape}, as this "
                f"layer's prepare makes them, but has {widths}."
            )
        return source.mask.shape[:-1]

    def weigh(
        self, projected: Float[Array, "*batch queries hidden"], source: Source
    ) -> Float[Array, "*batch queries positions"]:
        """The weights, in float32 or wider, for queries that have met `query_weight` already."""
        wide = jnp.promote_types(projected.dtype, jnp.float32)
        keys = source.keys.astype(projected.dtype)
        if self.kind == "dot":
            scores = jnp.einsum("...qh,...sh->...qs", projected, keys, preferred_element_type=wide)
            scores = scores * self.query_size**-0.5
        else:
            scores = _additive_scores(projected, keys, jnp.asarray(self.score_weight, wide))
        live = source.mask[..., None, :]
        # A finite floor, unlike -inf, leaves no NaN when every position is dead.
        return jnp.where(live, jax.nn.softmax(jnp.where(live, scores, jnp.finfo(wide).min)), 0)


# Recomputing the tanh in the backward pass saves storing queries × positions × hidden numbers.
@jax.checkpoint
def _additive_scores(queries: Array, keys: Array, score_weight: Array) -> Array:
    return jnp.sum(jnp.tanh(queries[..., None, :] + keys[..., None, :, :]) * score_weight, axis=-1)


@jax.jit
def _prepare(layer: Attention, memory: Array, lengths: Array | None, mask: Array | None) -> Source:
    values, live = clear_padding(memory, lengths, mask)
    keys = values @ jnp.asarray(layer.key_weight, values.dtype)
    if layer.bias is not None:
        keys = keys + jnp.asarray(layer.bias, values.dtype)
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


def check_padding(layer: str, shape: tuple[int, ...], lengths: Any, mask: Any) -> tuple[Any, Any]:
    """`lengths` and `mask` as arrays or None, for sequences of `shape`, whose last axis is time."""
    if lengths is not None and mask is not None:
        raise ValueError(f"{layer} takes lengths or mask, but got both.")
    lengths, mask = (
        each if each is None or isinstance(each, jax.Array) else np.asarray(each)
        for each in (lengths, mask)
    )
    for name, given, needed in [("lengths", lengths, shape[:-1]), ("mask", mask, shape)]:
        if given is not None and given.shape != needed:
            raise ValueError(
                f"{layer} needs {name} of shape {list(needed)}, but got {describe(given)}."
            )
    # An additive mask of 0 and -inf would be read the wrong way round.
    if mask is not None and jnp.issubdtype(mask.dtype, jnp.floating):
        raise TypeError(f"{layer} needs mask to be boolean, but got {describe(mask)}.")
    if lengths is not None and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{layer} needs lengths to be integers, but got {describe(lengths)}.")
    if isinstance(lengths, np.ndarray) and ((lengths < 0) | (lengths > shape[-1])).any():
        raise IndexError(f"{layer} needs lengths in 0..{shape[-1]}, but got {lengths}.")
    return lengths, mask


def clear_padding(x: Array, lengths: Array | None, mask: Array | None) -> tuple[Array, Array]:
    """`x` with zeros at dead steps, and which are live. An impossible length gives live NaN."""
    steps = x.shape[-2]
    if lengths is None:
        live = jnp.ones(x.shape[:-1], bool) if mask is None else mask.astype(bool)
    else:
        lengths = lengths.astype(int)[..., None]
        impossible = (lengths < 0) | (lengths > steps)
        live = (jnp.arange(steps) < lengths) | impossible
        x = jnp.where(impossible[..., None], jnp.nan, x)
    return jnp.where(live[..., None], x, 0), live
