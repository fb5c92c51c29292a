"""The tokens that `min_length` and `no_repeat_ngram` rule out at a step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nnlib.decoding.problem import Problem


def constrained(
    problem: Problem,
    logits: Float[Array, "*batch vocab"],
    texts: Int[Array, "*batch max_length"] | None,
    time: Int[Array, ""],
) -> Array:
    """`logits` with -inf for each such token. `texts`, so far, are needed only for n-grams."""
    if problem.min_length and problem.eos is not None:
        is_eos = jax.lax.broadcasted_iota(int, logits.shape, logits.ndim - 1) == problem.eos
        logits = jnp.where(is_eos & (time < problem.min_length), -jnp.inf, logits)
    if (n := problem.no_repeat_ngram) is None:
        return logits

    def without_repeats(logits: Array, text: Array) -> Array:
        # An n-gram that starts as the text now ends must not get its last token again.
        ending = jax.lax.dynamic_slice_in_dim(text, time - (n - 1), n - 1)
        starts = jnp.arange(problem.max_length - n + 1)
        repeats = (text[starts[:, None] + jnp.arange(n - 1)[None]] == ending[None]).all(1)
        banned = jnp.where(repeats & (starts + n <= time.astype(int)), text[n - 1 :], len(logits))
        return logits.at[banned].set(-jnp.inf, mode="drop")

    for _ in logits.shape[:-1]:
        without_repeats = jax.vmap(without_repeats)
    return without_repeats(logits, texts)  # type: ignore[arg-type]
