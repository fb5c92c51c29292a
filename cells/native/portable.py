"""The kernels' passes in plain JAX, for programs that cannot hold a kernel."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells import xla
from cells.cell import Cell
from cells.derivatives import pull_back
from cells.job import Gradients, Job, Result, Wanted
from cells.masking import zero_unless
from cells.native.passes import Residuals, as_records
from cells.native.schedule import Schedule
from cells.timeline import Timeline
from cells.xla import passes, tuning


def forward(cell: Cell, time: Timeline, groups: int, job: Job) -> tuple[Result, Residuals]:
    """XLA drops the residuals unless they leave the program. Then a kernel may read them."""
    result, saved = passes.forward(cell, time, tuning.tune(job, time), job, save=True)
    gates = passes.saved_gates(cell, saved)
    hs = time.as_run(zero_unless(job.keep, time.delay(saved.hs, job.state[0])))
    parts = [*gates, *jax.tree.leaves(saved.memories), job.scaled(hs)]

    def in_running_order(x: Array) -> Array:
        return time.as_run(x.reshape(job.x.shape[:2])).ravel()

    places = jnp.arange(job.x.shape[0] * job.x.shape[1], dtype=jnp.int32)
    live = in_running_order(places >= 0 if job.live is None else job.live)
    live_first = jnp.argsort(~live, stable=True)
    rows = lax.rem(places, jnp.int32(len(job.state[0])))
    entries = jnp.stack([rows, in_running_order(places)], 1)[live_first]
    bounds = jnp.minimum(jnp.arange(groups + 1, dtype=jnp.int32), 1) * live.sum(dtype=jnp.int32)
    return result, (Schedule(entries, bounds), as_records(cell, parts)[live_first])


def backward(
    cell: Cell, time: Timeline, job: Job, saved: Residuals, cotangents: Result, _: Wanted
) -> Gradients:
    """It starts again from the job, because reading residuals would gather a sharded batch."""
    return pull_back(lambda job: xla.run(cell, time, job), job, cotangents)
