"""The arrays that the kernels are given, and what is made of those that they fill."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells.cell import Cell
from cells.job import Gradients, Job, RecurrentWeights, Result, State, Wanted
from cells.native.backward import Backward
from cells.native.custom_call import InPlace, launch
from cells.native.forward import Forward
from cells.native.host import LANES
from cells.native.schedule import Schedule
from cells.native.tuning import Tuning
from cells.native.vectorise import Program
from cells.native.workspace import Records, Variant, Workspace
from cells.timeline import Timeline

Residuals = tuple[Schedule, Array]


def forward(
    cell: Cell, step: Program, time: Timeline, tuning: Tuning, job: Job, *, save: bool
) -> tuple[Result, Residuals]:
    steps, (batch, width) = job.x.shape[time.axis], job.state[0].shape
    next_step, next_row = (batch, 1) if time.axis == 0 else (1, steps)
    origin, next_step = ((steps - 1) * next_step, -next_step) if time.reverse else (0, next_step)
    count = steps * batch
    arrays = Forward(
        _workspace(cell, tuning, job, _scratch(len(cell.inputs), _padded(width), job.x.shape[2])),
        order=jnp.array([origin, next_step, next_row], jnp.int32),
        bias=_pad(job.weights.bias.reshape(-1, width)),
        state=InPlace(_stack(job.state)),
        outputs=_floats(count, width),
        schedule=Schedule(_integers(count, 2), _integers(tuning.groups + 1)),
        records=_records(cell, width, count if save else tuning.groups * tuning.chunk),
    )
    done = launch(arrays, Variant(cell, step, tuning.by_columns, save), tuning.threads)
    outputs = done.outputs.reshape(*job.x.shape[:2], width).astype(job.x.dtype)
    return (outputs, _unstack(done.state, job.state)), (done.schedule, done.records)


def backward(
    cell: Cell,
    step: Program,
    tuning: Tuning,
    job: Job,
    saved: Residuals,
    cotangents: Result,
    wanted: Wanted,
) -> Gradients:
    width, size, count = job.state[0].shape[1], job.x.shape[2], len(saved[1])
    matrices = (size, cell.inputs), (width, cell.recurrent), (1, cell.gates)
    arrays = Backward(
        _workspace(cell, tuning, job, _scratch(wanted.x * len(cell.inputs), _padded(size), width)),
        *saved,
        d_outputs=cotangents[0].reshape(count, width).astype(jnp.float32),
        d_state=InPlace(_stack(cotangents[1])),
        d_x=_floats(wanted.x * count, size),
        d_weights=[
            _floats(wanted.weights * tuning.groups, rows, len(gates), _padded(width))
            for rows, gates in matrices
        ],
        d_records=_records(cell, width, tuning.groups, tuning.chunk),
    )
    done = launch(arrays, Variant(cell, step, tuning.by_columns), tuning.threads)
    d_weights, d_x = jax.tree.map(jnp.zeros_like, (job.weights, job.x))
    if wanted.weights:
        sums = zip((sum(d[1:], d[0]) for d in done.d_weights), job.weights[:3], strict=True)
        d_weights = RecurrentWeights(*(d[..., :width].reshape(like.shape) for d, like in sums))
    if wanted.x:
        d_x = done.d_x.reshape(job.x.shape).astype(job.x.dtype)
    return d_weights, d_x, _unstack(done.d_state, job.state)


def as_records(cell: Cell, parts: list[Array]) -> Array:
    """What `forward` would save, from each part of `Records` as an array [T, B, H]."""
    steps, batch, width = parts[0].shape
    rows = _pad(jnp.stack(parts, 2).astype(jnp.float32)).reshape(steps * batch, -1)
    spare = _records(cell, width).shape[0] - rows.shape[1]
    return lax.bitcast_convert_type(jnp.pad(rows, [(0, 0), (0, spare)]), jnp.uint32)


def _workspace(cell: Cell, tuning: Tuning, job: Job, packed_w: Any) -> Workspace:
    """Absent flags and factors become ones, so that one kernel serves every job."""
    x, h = job.x.reshape(-1, job.x.shape[2]).astype(jnp.float32), job.state[0]
    width = h.shape[1]
    live, keep = (jnp.ones(len(x), bool) if f is None else f.ravel() for f in (job.live, job.keep))
    w, u = (m.reshape(len(m), -1, width) for m in (job.weights.input, job.weights.recurrent))
    packed_u = _scratch(len(cell.recurrent), _padded(width), width)
    xs = _rows(tuning.groups, tuning.chunk, _padded(x.shape[1]))
    return Workspace(
        x, live, keep, _pad(job.scaled(jnp.ones_like(h))), w, u, packed_w, packed_u, xs
    )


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


def _scratch(*shape: int) -> jax.ShapeDtypeStruct:
    """Floats that JAX sees as unsigned, so that `jax_debug_nans` ignores the unwritten ones."""
    return jax.ShapeDtypeStruct(shape, jnp.uint32)


def _rows(*shape: int) -> jax.ShapeDtypeStruct:
    """Rows of an odd number of cache lines, so that a column spreads over all of a cache's sets."""
    return _scratch(*shape[:-1], shape[-1] | 16)


def _records(cell: Cell, width: int, *leading: int) -> jax.ShapeDtypeStruct:
    return _rows(*leading, Records.row_count(cell) * _padded(width))
