"""The loops over chunks of steps, and over the steps of a chunk."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax

from cells.backends.timeline import Index
from cells.backends.xla.tuning import Tuning

Carry = TypeVar("Carry")


def over_chunks(
    body: Callable[[Index, Index, Carry], Carry],
    steps: int,
    chunk: int,
    carry: Carry,
    *,
    reverse: bool,
) -> Carry:
    """Run `body(start, first, carry)` for each chunk, whose own steps are `start + (first..chunk)`.

    All chunks are equally long, so the last one may overlap its neighbour by `first` steps.
    """
    if chunk == steps:
        return body(0, 0, carry)
    count = -(-steps // chunk)

    def run(n: Index, carry: Carry) -> Carry:
        start = (count - 1 - n if reverse else n) * chunk
        first = jnp.maximum(start + chunk - steps, 0) if steps % chunk else 0
        return body(start - first, first, carry)

    return lax.fori_loop(0, count, run, carry)


def over_steps(
    body: Callable[[Index, Carry], Carry],
    first: Index,
    tuning: Tuning,
    carry: Carry,
    *,
    reverse: bool,
) -> Carry:
    """Run `body(k, carry)` for k in `first..chunk`."""
    return lax.fori_loop(
        0,
        tuning.chunk - first,
        lambda n, carry: body(tuning.chunk - 1 - n if reverse else first + n, carry),
        carry,
        unroll=tuning.unroll if isinstance(first, int) else 1,
    )
