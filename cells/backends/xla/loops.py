"""The loops over chunks of steps, and over the steps of a chunk."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from cells.backends.job import Job
from cells.backends.timeline import Index, Timeline
from cells.backends.xla.tuning import Tuning
from cells.masking import zero_unless

Carry = TypeVar("Carry")
Stored = TypeVar("Stored")


class Chunk(NamedTuple):
    """The steps `start + k`, for k in `0..tuning.chunk`, as one pass goes through them.

    All chunks are equally long, so the one that runs first may overlap the next. Then only the
    first `own` steps that it comes to are its own.
    """

    job: Job
    tuning: Tuning
    reverse: bool
    start: Index
    own: Index

    def part(self) -> Job:
        """With time first, so that each step's share of a product is contiguous."""
        time, steps = self.job.time, self.tuning.chunk
        part = self.job.map_steps(
            lambda x: time.read_span(x, self.start, steps).swapaxes(0, time.axis)
        )
        return replace(part, time=time._replace(axis=0), x=zero_unless(part.live, part.x))

    def live(self, k: Index) -> Array | None:
        """An unrolled loop cannot stop early, so it takes the next chunk's steps as dead ones."""
        live = self.job.time.read(self.job.live, self.start + k)
        if self.tuning.unroll == 1 or isinstance(self.own, int):
            return live
        is_own = (self.tuning.chunk - 1 - k if self.reverse else k) < self.own
        return is_own if live is None else is_own & live

    def over_steps(
        self,
        step: Callable[[Index, Carry], tuple[Carry, PyTree]],
        store: Callable[[Index, PyTree, Stored], Stored],
        carry: Carry,
        stored: Stored,
    ) -> tuple[Carry, Stored]:
        """Run `carry, values = step(k, carry)`, and `stored = store(k, values, stored)`.

        On a GPU each write is a launch. So where the loop is unrolled, `store` gets the stacked
        values of a whole block of steps, from `k` on.
        """
        steps, size = self.tuning.chunk, self.tuning.unroll

        def block(n: Index, both: tuple[Carry, Stored]) -> tuple[Carry, Stored]:
            first = steps - (n + 1) * size if self.reverse else n * size
            if size == 1:
                carry, values = step(first, both[0])
            else:
                carry, values = lax.scan(
                    lambda carry, k: step(first + k, carry),
                    both[0],
                    jnp.arange(size),
                    reverse=self.reverse,
                    unroll=True,
                )
            return carry, store(first, values, both[1])

        return lax.fori_loop(0, self.own if size == 1 else steps // size, block, (carry, stored))


def over_chunks(
    body: Callable[[Chunk, Carry], Carry], job: Job, tuning: Tuning, carry: Carry, *, reverse: bool
) -> Carry:
    steps, length = job.steps, tuning.chunk
    if length == steps:
        return body(Chunk(job, tuning, reverse, 0, length), carry)
    count = -(-steps // length)

    def run(n: Index, carry: Carry) -> Carry:
        done_after = steps - (count - 1 - n) * length
        own = jnp.minimum(done_after, length) if steps % length else length
        done = done_after - own
        return body(
            Chunk(job, tuning, reverse, steps - length - done if reverse else done, own), carry
        )

    return lax.fori_loop(0, count, run, carry)


def write(time: Timeline, stored: Stored, t: Index, values: PyTree, column: int = 0) -> Stored:
    """Store the values of step `t`, or the stacked values of the steps from `t` on."""

    def each(array: Array, value: Array) -> Array:
        if value.ndim == 2:
            return time.write(array, t, value, column)
        span = time.from_running_order(value).astype(array.dtype)
        return _update_slice(array, span, time.corner(array, t, len(value), column))

    return jax.tree.map(each, stored, values)


@custom_vmap
def _update_slice(array: Array, span: Array, corner: list[Array]) -> Array:
    return lax.dynamic_update_slice(array, span, corner, allow_negative_indices=False)


@_update_slice.def_vmap
def _update_each_members_slice(
    size: int, mapped: list[bool], array: Array, span: Array, corner: list[Array]
) -> tuple[Array, bool]:
    """Members share the corner. JAX's own rule scatters, which takes a GPU three more launches."""
    array, span = (
        x if is_mapped else lax.broadcast(x, (size,))
        for x, is_mapped in zip((array, span), mapped, strict=False)
    )
    return _update_slice(array, span, [jnp.int32(0), *corner]), True
