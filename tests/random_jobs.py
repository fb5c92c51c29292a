"""Jobs with every feature in use, for comparing one back end with another."""

import re
from functools import partial

import jax
import jax.numpy as jnp
from recurrent_oracle import OPTIMISED, normal, random_like

from cells.backends import reference
from cells.backends.job import Job, Wanted
from cells.weights import initial_state


def random_job(layer, time, steps=10, batch=2, alive=1.0, seed=2):
    """`alive` is in standard deviations. The state is positive, because an sLSTM divides by it."""
    weights, live = layer.weights[0], normal(steps, batch, 1, seed=seed) < alive
    state = random_like(initial_state(layer.cell, weights, (batch,), jnp.float32))
    state = jax.tree.map(lambda part: 0.5 + abs(part), state)
    carries_state = ~live | (normal(steps, batch, 1, seed=seed + 1) < 1)
    x = jnp.where(live, normal(steps, batch, layer.input_size), jnp.nan)
    job = Job(layer.cell, time, weights, x, state, live, carries_state, 1 / state[0])
    return job.map_steps(lambda a: a.swapaxes(0, time.axis))


def with_gradients(forward, backward, job):
    """The results without and with a backward pass, and the gradients.

    `forward` and `backward` are each a back end and its tuning.
    """
    inferred, _ = forward[0].forward(job, forward[1], False)
    result, saved = forward[0].forward(job, forward[1], True)
    cotangents = random_like(result)
    return (
        inferred,
        result,
        backward[0].backward(job, backward[1], result[0], saved, cotangents, Wanted()),
    )


def evaluate(job, forward=(reference, None), backward=None, options=OPTIMISED):
    run = partial(with_gradients, forward, backward or forward)
    return jax.jit(run, compiler_options=options)(job)


def cpu_kernels(lowered):
    """Which of the "forward" and "backward" CPU kernels a lowered program calls."""
    return set(re.findall(r"custom_call @nnlib_([a-z]+)_", lowered.as_text()))
