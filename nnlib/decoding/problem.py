"""What sampling and beam search are given, checked, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from cells.checks import Unmet, check_count, describe
from cells.precision import wide_dtype
from nnlib.layers.layer import setting
from nnlib.layers.traced import trace

Step = Callable[[Int[Array, " batch"], PyTree, PyTree], tuple[Float[Array, "batch vocab"], PyTree]]


class Hypotheses(NamedTuple):
    """Texts, and their log probabilities as `scores`. A text is `tokens[..., :length]`.

    It has no `bos` or `eos`, and a length of `max_length` means that it was cut off. The rest of
    `tokens` is `eos`, or 0 if there is none, or the blank for `ctc_decode`.
    """

    tokens: Int[Array, "*batch max_length"]
    lengths: Int[Array, "*batch"]
    scores: Float[Array, "*batch"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    step: Step
    state: PyTree
    context: PyTree
    bos: Any
    eos: int | None = setting()
    max_length: int = setting()
    min_length: int = setting()
    no_repeat_ngram: int | None = setting()
    score_dtype: np.dtype = setting()

    @property
    def filler(self) -> int:
        return self.eos or 0

    def full(self, value: ArrayLike, dtype: Any, *shape: int) -> Array:
        """`value` repeated to `[batch, *shape]`, and sharded as the batch is."""
        rows = _rows(self.bos, self.state).reshape(-1, *[1] * len(shape))
        return jnp.where(rows == 0, jnp.full((1, *shape), value, dtype), jnp.zeros((), dtype))

    def first_tokens(self) -> Int[Array, " batch"]:
        return _rows(self.bos, self.state) + self.bos.astype(jnp.int32)

    def advance(self, tokens: Int[Array, " batch"], state: PyTree) -> tuple[Array, PyTree]:
        logits, state = self.step(tokens, state, self.context)
        return logits.astype(self.score_dtype), state

    def is_eos(self, tokens: Array) -> Array:
        return jnp.zeros(tokens.shape, bool) if self.eos is None else tokens == self.eos


def checked_problem(
    step: Step,
    state: PyTree,
    context: PyTree,
    bos: ArrayLike,
    eos: int | None,
    max_length: int,
    min_length: int,
    no_repeat_ngram: int | None,
) -> Problem:
    """Check the arguments against each other and against what `step` returns."""
    check_count("max_length", max_length)
    check_count("min_length", min_length, 0, max_length)
    if no_repeat_ngram is not None:
        check_count("no_repeat_ngram", no_repeat_ngram)
        no_repeat_ngram = int(no_repeat_ngram) if no_repeat_ngram < max_length else None
    bos = bos if isinstance(bos, jax.Array) else np.asarray(bos)
    if not jnp.issubdtype(bos.dtype, jnp.integer):
        raise Unmet("bos to be an integer", describe(bos), TypeError)
    if bos.ndim > 1:
        raise Unmet("bos of shape [] or [batch]", describe(bos))
    batch = _batch_size(bos, state)

    tokens = jax.eval_shape(_rows, bos, state)
    traced, results = trace(step, tokens, state, context)
    logits = _check_results(results, state, batch)
    if eos is not None:
        if isinstance(eos, jax.core.Tracer) or not np.issubdtype(np.asarray(eos).dtype, np.integer):
            raise Unmet("eos to be a Python int or None", repr(eos), TypeError)
        if not 0 <= (eos := int(eos)) < logits.shape[1]:
            raise Unmet(f"eos in 0..{logits.shape[1] - 1}", eos, IndexError)
    return Problem(
        step=traced,
        state=state,
        context=context,
        bos=bos,
        eos=eos,
        max_length=int(max_length),
        min_length=int(min_length),
        no_repeat_ngram=no_repeat_ngram,
        score_dtype=wide_dtype(logits.dtype),
    )


def _rows(bos: Any, state: PyTree) -> Int[Array, " batch"]:
    """Zeros, computed from the arguments so that they are sharded alike."""
    arrays = [leaf for leaf in jax.tree.leaves((bos, state)) if leaf.ndim]
    zeros = [jnp.zeros_like(leaf, jnp.int32).sum(tuple(range(1, leaf.ndim))) for leaf in arrays]
    return sum(zeros[1:], zeros[0]).astype(jnp.int32)


def _batch_size(bos: Any, state: PyTree) -> int:
    arrays = [leaf for leaf in jax.tree.leaves((bos, state)) if np.ndim(leaf)]
    if len({array.shape[0] for array in arrays}) != 1:
        raise Unmet(
            "the arrays of state, and bos if it is one, to have the batch as their first axis",
            f"state {_types(state)} and bos of shape {list(bos.shape)}",
        )
    return arrays[0].shape[0]


def _check_results(results: Any, state: PyTree, batch: int) -> Any:
    """The shape and dtype of the logits."""
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise Unmet("step to return (logits, state)", _types(results))
    logits, new_state = results
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != 2 or shape[0] != batch or shape[1] == 0:
        raise Unmet(f"logits of shape [{batch}, vocabulary] from step", _types(logits))
    if jax.tree.flatten(_types(new_state)) != jax.tree.flatten(_types(state)):
        raise Unmet(
            "step to keep the state's structure, shapes and dtypes",
            f"one that turned {_types(state)} into {_types(new_state)}",
        )
    return logits


def _types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: describe(jax.typeof(leaf)), tree)
