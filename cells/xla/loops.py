"""Loops over time, and the reads and writes inside them, in forms that XLA compiles well."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells.xla.tuning import Tuning


def over_chunks(
    body: Callable[[Any, Any, Any], Any], steps: int, chunk: int, carry: Any, *, reverse: bool
) -> Any:
    """Run `body(start, first, carry)` for each chunk, whose own steps are `start + (first..chunk)`.

    All chunks are equally long, so the last one may overlap its neighbour by `first` steps.
    """
    if chunk == steps:
        return body(0, 0, carry)
    count = -(-steps // chunk)

    def run(n: Any, carry: Any) -> Any:
        start = (count - 1 - n if reverse else n) * chunk
        first = jnp.maximum(start + chunk - steps, 0) if steps % chunk else 0
        return body(start - first, first, carry)

    return lax.fori_loop(0, count, run, carry)


def over_steps(
    body: Callable[[Any, Any], Any], first: Any, tuning: Tuning, carry: Any, *, reverse: bool
) -> Any:
    """Run `body(k, carry)` for k in `first..chunk`."""
    return lax.fori_loop(
        0,
        tuning.chunk - first,
        lambda n, carry: body(tuning.chunk - 1 - n if reverse else first + n, carry),
        carry,
        unroll=tuning.unroll if isinstance(first, int) else 1,
    )


def blank(like: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
    """Zeros that `shard_map` types as it does `like`."""
    return jnp.zeros_like(like, dtype, shape)


def read(tree: Any, t: Any) -> Any:
    return jax.tree.map(lambda x: read_columns(x, t, 0, x.shape[-1]), tree)


def read_columns(x: Array, t: Any, start: int, width: int) -> Array:
    """`x[t, :, start : start + width]`. Slicing one read twice would stop XLA vectorising."""
    corner = jnp.int32(t), jnp.int32(0), jnp.int32(start)
    return lax.dynamic_slice(x, corner, (1, x.shape[1], width), allow_negative_indices=False)[0]


def read_chunk(x: Array, start: Any, steps: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, steps, allow_negative_indices=False)


def write(tree: Any, t: Any, values: Any) -> Any:
    """Store `values` at step `t`, or from step `t` on if they have a time axis."""

    def store(x: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(
            x, value.astype(x.dtype), t, 0, allow_negative_indices=False
        )

    return jax.tree.map(store, tree, values)
