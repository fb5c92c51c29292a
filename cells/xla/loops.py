"""The loops over chunks of steps, and over the steps of a chunk."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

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
