"""The arrays that the kernels are given, and what is made of those that they fill."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells.backends.job import Gradients, Job, Result, Saved, Wanted
from cells.backends.native.backward_kernel import Backward
from cells.backends.native.custom_call import InPlace, launch
from cells.backends.native.forward_kernel import Forward
from cells.backends.native.host import LANES
from cells.backends.native.schedule import Schedule
from cells.backends.native.steps import Steps
from cells.backends.native.tuning import Tuning
from cells.backends.native.workspace import Variant, Workspace
from cells.weights import RecurrentWeights, State


def forward(job: Job, tuning: Tuning, save: bool) -> tuple[Result, Saved | None]:
    width, (memories, memory_tree) = job.width, jax.tree.flatten(job.state[1])
    leading = save * job.steps, job.batch
    arrays = Forward(
        _workspace(job, tuning, _floats(len(job.cell.inputs), _padded(width), job.x.shape[2])),
        bias=_pad(job.weights.bias.reshape(-1, width)),
        state=InPlace(_stack(job.state)),
        outputs=_floats(job.steps * job.batch, width),
        totals=_floats(*leading, job.weights.bias.size),
        memories=[_floats(*leading, width)] * len(memories),
    )
    done = launch(arrays, _variant(job, tuning), tuning.threads)
    outputs = done.outputs.reshape(*job.x.shape[:2], width).astype(job.x.dtype)
    saved = Saved(done.totals, jax.tree.unflatten(memory_tree, done.memories))
    return (outputs, _unstack(done.state, job.state)), saved if save else None


def backward(
    job: Job, tuning: Tuning, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    cell, width, size = job.cell, job.width, job.x.shape[2]
    matrices = (size, cell.inputs), (width, cell.recurrent), (1, cell.gates)
    arrays = Backward(
        _workspace(job, tuning, _floats(wanted.x * len(cell.inputs), _padded(size), width)),
        first_h=job.state[0],
        outputs=_by_place(outputs),
        totals=saved.totals,
        memories=jax.tree.leaves(saved.memories),
        d_outputs=_by_place(cotangents[0]),
        d_state=InPlace(_stack(cotangents[1])),
        d_x=_floats(wanted.x * job.steps * job.batch, size),
        d_weights=[
            _floats(wanted.weights * tuning.groups, rows, len(gates), _padded(width))
            for rows, gates in matrices
        ],
    )
    done = launch(arrays, _variant(job, tuning), tuning.threads)
    d_weights, d_x = jax.tree.map(jnp.zeros_like, (job.weights, job.x))
    if wanted.weights:
        sums = zip((sum(d[1:], d[0]) for d in done.d_weights), job.weights[:3], strict=True)
        d_weights = RecurrentWeights(*(d[..., :width].reshape(like.shape) for d, like in sums))
    if wanted.x:
        d_x = done.d_x.reshape(job.x.shape).astype(job.x.dtype)
    return d_weights, d_x, _unstack(done.d_state, job.state)


def _variant(job: Job, tuning: Tuning) -> Variant:
    return Variant(job.cell, Steps.of(job), tuning.by_columns)


def _workspace(job: Job, tuning: Tuning, packed_w: jax.ShapeDtypeStruct) -> Workspace:
    """Absent flags and factors become ones, so that one kernel serves every job."""
    width, count, chunks = job.width, job.steps * job.batch, (tuning.groups, tuning.chunk)
    live, carries_state = (
        jnp.ones(count, bool) if flags is None else flags.ravel()
        for flags in (job.live, job.carries_state)
    )
    w, u = (m.reshape(len(m), -1, width) for m in (job.weights.input, job.weights.recurrent))
    return Workspace(
        Schedule(live, _order(job), _integers(count, 2), _integers(tuning.groups + 1)),
        x=_by_place(job.x),
        carries_state=carries_state,
        h_scale=_pad(job.scaled(jnp.ones_like(job.state[0]))),
        w=w,
        u=u,
        packed_w=packed_w,
        packed_u=_floats(len(job.cell.recurrent), _padded(width), width),
        xs=_spread_rows(*chunks, _padded(job.x.shape[2])),
        rows=_spread_rows(*chunks, (len(job.cell.gates) + 1) * _padded(width)),
    )


def _order(job: Job) -> Array:
    """A constant of the program that holds the kernel, so no transformation can replace it."""
    next_step, next_row = (job.batch, 1) if job.time.axis == 0 else (1, job.steps)
    if job.time.reverse:
        return jnp.array([(job.steps - 1) * next_step, -next_step, next_row], jnp.int32)
    return jnp.array([0, next_step, next_row], jnp.int32)


def _by_place(x: Array) -> Array:
    return x.reshape(-1, x.shape[2]).astype(jnp.float32)


def _padded(size: int) -> int:
    return size + -size % LANES


def _pad(x: Array) -> Array:
    spare = -x.shape[-1] % LANES
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]) if spare else x


def _stack(state: State) -> Array:
    return _pad(jnp.stack(jax.tree.leaves(state), 1))


def _unstack(stacked: Array, like: State) -> State:
    parts = jnp.unstack(stacked[..., : like[0].shape[1]], axis=1)
    return jax.tree.unflatten(jax.tree.structure(like), parts)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _spread_rows(*shape: int) -> jax.ShapeDtypeStruct:
    """Rows of an odd number of cache lines, so that a column spreads over all of a cache's sets."""
    return _floats(*shape[:-1], shape[-1] | 16)
