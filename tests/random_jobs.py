"""Jobs with every feature in use, for comparing one back end with another."""

import jax
import jax.numpy as jnp
from recurrent_oracle import OPTIMISED, normal, random_like

from cells.job import Job, initial_state


def random_job(layer, time, steps=10, batch=2, alive=1.0, seed=2):
    """`alive` is in standard deviations. The state is positive, because an sLSTM divides by it."""
    weights, live = layer.weights[0], normal(steps, batch, 1, seed=seed) < alive
    state = random_like(initial_state(layer.cell, weights, (batch,), jnp.float32))
    state = jax.tree.map(lambda part: 0.5 + abs(part), state)
    keep = ~live | (normal(steps, batch, 1, seed=seed + 1) < 1)
    x = jnp.where(live, normal(steps, batch, layer.input_size), jnp.nan)
    job = Job(weights, x, state, live, keep, 1 / state[0])
    return job.map_steps(lambda a: a.swapaxes(0, time.axis))


def with_gradients(run, job):
    """The results without and with a backward pass, and the gradients."""
    arrays, rest = job.split()
    result, pull = jax.vjp(lambda *arrays: run(Job(*arrays, *rest)), *arrays)
    return run(job), result, pull(random_like(result))


def evaluate(run, job):
    return jax.jit(lambda job: with_gradients(run, job), compiler_options=OPTIMISED)(job)
