"""Jobs with every feature in use, for comparing one back end with another."""

import platform
import re
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from recurrent_oracle import OPTIMISED, normal, random_like

from cells.backends import choice, reference
from cells.backends.job import Wanted
from cells.recur import _job
from cells.weights import initial_state

# The kernel's tests expect it to be the default, also on a machine that has not been checked.
choice.RUN_BY_CI.add(("native", sys.platform, platform.machine()))


def random_job(layer, time, steps=10, batch=2, alive=1.0, seed=2):
    """`alive` is in standard deviations. The state is positive, because an sLSTM divides by it."""
    weights, live = layer.weights[0], normal(steps, batch, 1, seed=seed) < alive
    state = random_like(initial_state(layer.cell, weights, (batch,), jnp.float32))
    state = jax.tree.map(lambda part: 0.5 + abs(part), state)
    carries_state = ~live | (normal(steps, batch, 1, seed=seed + 1) < 1)
    x = jnp.where(live, normal(steps, batch, layer.input_size), jnp.nan)
    job = _job(layer.cell, time, weights, x, state, live, resets=True)
    seeds = np.random.default_rng(seed).integers(-(2**31), 2**31, live.shape, np.int32)
    job = replace(job, carries_state=carries_state, h_scale=1 / state[0], zoneout=layer.zoneout)
    job = replace(job, zoneout_seeds=seeds if layer.zoneout else None)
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
