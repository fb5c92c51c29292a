"""Gradients in scratch memory that grows as √T: keep a state for each segment, and rerun it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells.derivatives import differentiable, pull_back
from cells.job import Gradients, Job, Result, State, Wanted
from cells.timeline import Timeline


def in_segments(
    run: Callable[[Job], Result], twin: Callable[[Job], Result], time: Timeline, job: Job
) -> Result:
    """`run(job)`. `twin` is the same function under ordinary autodiff.

    Segments are cut from the caller's layout and written back in place. `jax.checkpoint` would need
    whole time-major copies of the input, the output and their gradients.
    """
    steps = job.x.shape[time.axis]
    size = math.isqrt(steps - 1) + 1
    count = -(-steps // size)

    def cut(job: Job, n: Any) -> tuple[Array, Job]:
        """Segment `n`. The last one overlaps its neighbour, by steps that are made dead."""
        start = jnp.minimum(n * size, steps - size)
        part = job.map_steps(lambda x: time.read_span(x, start, size))
        if steps % size == 0:
            return start, part
        k = lax.broadcasted_iota(int, (*part.x.shape[:2], 1), time.axis)
        own = start + (size - 1 - k if time.reverse else k) >= n * size
        live = own if part.live is None else own & part.live
        return start, part._replace(live=live, keep=None if part.keep is None else part.keep | ~own)

    def add_at(whole: Array, start: Array, part: Array) -> Array:
        return time.write_span(whole, start, part + time.read_span(whole, start, size))

    def forward(job: Job) -> tuple[Result, State]:
        def segment(carry: Result, n: Array) -> tuple[Result, State]:
            (outputs, state), (start, part) = carry, cut(job, n)
            new_outputs, new_state = run(part._replace(state=state))
            return (add_at(outputs, start, new_outputs), new_state), state

        outputs = time.blank(job.state[0], steps, job.state[0].shape[1], job.x.dtype)
        return lax.scan(segment, (outputs, job.state), jnp.arange(count))

    def backward(job: Job, states: State, cotangents: Result, _: Wanted) -> Gradients:
        def segment(carry: Gradients, inputs: Any) -> tuple[Gradients, None]:
            (d_weights, d_x, d_state), (n, state) = carry, inputs
            start, part = cut(job, n)
            d_outputs = time.read_span(cotangents[0], start, size)
            more, d_part, d_state = pull_back(run, part._replace(state=state), (d_outputs, d_state))
            d_weights = jax.tree.map(jnp.add, d_weights, more)
            return (d_weights, add_at(d_x, start, d_part), d_state), None

        zeros: Any = jax.tree.map(jnp.zeros_like, (job.weights, job.x))
        inputs = jnp.arange(count), states
        return lax.scan(segment, (zeros[0], zeros[1], cotangents[1]), inputs, reverse=True)[0]

    return differentiable(lambda job: forward(job)[0], forward, backward, twin)(job)
