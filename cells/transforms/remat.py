"""Gradients in scratch memory that grows as √T: keep a state for each segment, and rerun it.

Segments are cut from the caller's layout and written back in place. `jax.checkpoint` alone would
need whole time-major copies of the input, the output and their gradients.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells.backends.choice import Passes
from cells.backends.job import Gradients, Job, Result, Wanted
from cells.weights import State


def segment_count(steps: int) -> int:
    return -(-steps // _segment_length(steps))


def forward(run: Callable[[Job], Result], job: Job) -> tuple[Result, State]:
    """`run(job)` a segment at a time, and the states that the segments start from."""

    def segment(carry: Result, n: Array) -> tuple[Result, State]:
        (outputs, state), (start, part) = carry, _segment(job, n)
        new_outputs, new_state = run(replace(part, state=state))
        return (_add_at(job, outputs, start, new_outputs), new_state), state

    h = job.state[0]
    outputs = job.time.zeros(h, job.steps, h.shape[1], job.x.dtype)
    return lax.scan(segment, (outputs, job.state), jnp.arange(segment_count(job.steps)))


def backward(
    passes: Passes, job: Job, states: State, cotangents: Result, wanted: Wanted
) -> Gradients:
    def segment(carry: Gradients, inputs: tuple[Array, State]) -> tuple[Gradients, None]:
        (d_weights, d_x, d_state), (n, state) = carry, inputs
        start, part = _segment(job, n)
        part = replace(part, state=state)
        (outputs, _), saved = passes.forward(part, True)
        d_result = job.time.read_span(cotangents[0], start, part.steps), d_state
        more, d_part, d_state = passes.backward(part, outputs, saved, d_result, wanted)
        d_weights = jax.tree.map(jnp.add, d_weights, more)
        return (d_weights, _add_at(job, d_x, start, d_part), d_state), None

    d_weights, d_x = jax.tree.map(jnp.zeros_like, (job.weights, job.x))
    inputs = jnp.arange(segment_count(job.steps)), states
    return lax.scan(segment, (d_weights, d_x, cotangents[1]), inputs, reverse=True)[0]


def _segment_length(steps: int) -> int:
    return math.isqrt(steps - 1) + 1


def _segment(job: Job, n: Array) -> tuple[Array, Job]:
    """Segment `n` and its first step. The last one overlaps its neighbour, by steps made dead."""
    time, length = job.time, _segment_length(job.steps)
    start = jnp.minimum(n * length, job.steps - length)
    part = job.map_steps(lambda x: time.read_span(x, start, length))
    if job.steps % length == 0:
        return start, part
    k = lax.broadcasted_iota(n.dtype, (*part.x.shape[:2], 1), time.axis)
    own = start + (length - 1 - k if time.reverse else k) >= n * length
    live = own if part.live is None else own & part.live
    carries_state = None if part.carries_state is None else part.carries_state | ~own
    return start, replace(part, live=live, carries_state=carries_state)


def _add_at(job: Job, whole: Array, start: Array, part: Array) -> Array:
    old = job.time.read_span(whole, start, part.shape[job.time.axis])
    return job.time.write_span(whole, start, part + old)
