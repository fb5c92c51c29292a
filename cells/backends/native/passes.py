"""The arrays that the kernels are given, and what is made of those that they fill."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from cells.backends.job import Gradients, Job, Result, Saved, Wanted
from cells.backends.native.backward_kernel import Backward
from cells.backends.native.custom_call import InPlace, launch
from cells.backends.native.forward_kernel import Forward
from cells.backends.native.host import LANES
from cells.backends.native.plan import Plan
from cells.backends.native.room import floats, integers, padded, spread_rows
from cells.backends.native.schedule import Schedule
from cells.backends.native.steps import Steps
from cells.backends.native.tuning import Tuning
from cells.backends.native.workspace import Variant, Workspace
from cells.quantized import dequantized, is_quantized
from cells.step import early_bias
from cells.weights import RecurrentWeights, State


def forward(job: Job, tuning: Tuning, save: bool) -> tuple[Result, Saved | None]:
    job = job if tuning.numbers == "int8" else _with_aligned_heads(dequantized(job))
    variant, matrices = _variant(job, tuning, "forward"), _matrices(job)
    memories, memory_tree = jax.tree.flatten(job.state[1])

    def room_for(name: str) -> jax.ShapeDtypeStruct:
        """A last panel that is not whole is always packed, since a read would run past its end."""
        rows, gates, columns = matrices[name].shape[:3]
        in_place = name in tuning.in_place and tuning.numbers != "bfloat16"
        return floats(gates, padded(columns % LANES if in_place else columns), _words(rows, tuning))

    packed = {name: room_for(name) for name in matrices}
    leading = save * job.steps, job.batch
    arrays = Forward(
        _workspace(job, tuning, variant.plan, matrices, packed),
        state=InPlace(_stack(job, job.state)),
        outputs=floats(job.steps * job.batch, job.sizes.h),
        totals=floats(*leading, job.weights.bias.size),
        memories=[floats(*leading, job.width)] * len(memories),
    )
    done = launch(arrays, variant, tuning.threads)
    outputs = done.outputs.reshape(*job.x.shape[:2], job.sizes.h).astype(job.x.dtype)
    saved = Saved(done.totals, jax.tree.unflatten(memory_tree, done.memories))
    return (outputs, _unstack(done.state, job.state)), saved if save else None


def backward(
    job: Job, tuning: Tuning, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    given, job = job, _with_aligned_heads(job)
    variant, matrices = _variant(job, tuning, "backward"), _matrices(job)

    def room_for_transpose(name: str) -> jax.ShapeDtypeStruct:
        rows, gates, columns = matrices[name].shape
        heads, is_used = job.sizes.heads if name == "recurrent" else 1, name != "input" or wanted.x
        return floats(is_used * gates, padded(rows * heads), _words(columns // heads, tuning))

    shapes = {name: matrix.shape for name, matrix in matrices.items()}
    shapes["vectors"] = 1, variant.vectors, _widest(job)
    packed = {name: room_for_transpose(name) for name in matrices}
    arrays = Backward(
        _workspace(job, tuning, variant.plan, matrices, packed),
        first_h=job.state[0],
        outputs=_by_place(outputs),
        totals=saved.totals,
        memories=jax.tree.leaves(saved.memories),
        d_outputs=_by_place(cotangents[0]),
        d_state=InPlace(_stack(job, cotangents[1])),
        d_x=floats(wanted.x * job.steps * job.batch, job.x.shape[2]),
        d_weights={
            name: floats(wanted.weights * tuning.groups, *shape) for name, shape in shapes.items()
        },
    )
    done = launch(arrays, variant, tuning.threads)
    d_weights, d_x = jax.tree.map(jnp.zeros_like, (given.weights, job.x))
    if wanted.weights:
        sums = {name: sum(d[1:], d[0]) for name, d in done.d_weights.items()}
        d_weights = _weight_gradients(job, sums)
        if job is not given:
            d_weights = d_weights._replace(recurrent=_own_blocks(given, d_weights.recurrent))
    if wanted.x:
        d_x = done.d_x.reshape(job.x.shape).astype(job.x.dtype)
    return d_weights, d_x, _unstack(done.d_state, job.state)


def _weight_gradients(job: Job, sums: dict[str, Array]) -> RecurrentWeights:
    gates, (d_vectors,) = len(job.cell.gates), sums.pop("vectors")
    found: PyTree = {"recurrent": None, "bias": d_vectors[:gates, : job.width].ravel()}
    found |= {name: d.reshape(getattr(job.weights, name).shape) for name, d in sums.items()}
    vectors, tree = jax.tree.flatten(job.vectors)
    rows = [d_vectors[n : n + 1, : like.shape[1]] for n, like in enumerate(vectors, gates)]
    return jax.tree.unflatten(tree, rows).placed_in(RecurrentWeights(**found))


def _with_aligned_heads(job: Job) -> Job:
    """Join neighbouring heads, with zeros between them, until each is a whole number of vectors."""
    _, width, h_size, heads = job.sizes
    common = math.gcd(width, h_size)
    joined = heads // (1 if common % LANES else math.gcd(heads, common // LANES))
    if joined == 1:
        return job
    blocks = jnp.where(_is_own_block(job, joined), job.weights.recurrent[None], 0)
    return replace(job, weights=job.weights._replace(recurrent=jax.lax.collapse(blocks, 0, 2)))


def _own_blocks(job: Job, d_joined: Array) -> Array:
    blocks = d_joined.reshape(-1, *job.weights.recurrent.shape)
    return jnp.where(_is_own_block(job, len(blocks)), blocks, 0).sum(0)


def _is_own_block(job: Job, joined: int) -> Array:
    """Which of the `joined` heads each column of the recurrent matrix belongs to, as flags."""
    head = np.arange(job.weights.recurrent.shape[1]) // (job.width // job.sizes.heads)
    return jnp.asarray(head % joined == np.arange(joined)[:, None, None])


def _variant(job: Job, tuning: Tuning, direction: str) -> Variant:
    steps, vectors = Steps.of(job), len(job.cell.gates) + len(jax.tree.leaves(job.vectors))
    plan = Plan(getattr(steps, direction), replaced=len(jax.tree.leaves(job.state)))
    return Variant(
        job.cell, steps, plan, vectors, tuning.by_columns, job.sizes.heads > 1, tuning.numbers
    )


def _matrices(job: Job) -> dict[str, Array]:
    columns = {"input": job.width, "recurrent": job.width, "projection": job.sizes.h}
    found = {name: getattr(job.weights, name) for name in columns}
    arrays = {
        name: m.values if is_quantized(m) else m for name, m in found.items() if m is not None
    }
    return {name: m.reshape(len(m), -1, columns[name], *m.shape[2:]) for name, m in arrays.items()}


def _words(depth: int, tuning: Tuning) -> int:
    return -(-depth // 2) if tuning.numbers == "bfloat16" else depth


def _workspace(
    job: Job,
    tuning: Tuning,
    plan: Plan,
    matrices: dict[str, Array],
    packed: dict[str, jax.ShapeDtypeStruct],
) -> Workspace:
    """Absent flags and factors become ones, so that one kernel serves jobs with and without."""
    count, groups, chunk, widest = job.steps * job.batch, tuning.groups, tuning.chunk, _widest(job)
    live, carries_state = (
        jnp.ones(count, bool) if flags is None else flags.ravel()
        for flags in (job.live, job.carries_state)
    )
    vectors = early_bias(job.weights).reshape(-1, job.width), *jax.tree.leaves(job.vectors)
    return Workspace(
        Schedule(live, _order(job), integers(count, 2), integers(groups + 1)),
        x=_by_place(job.x),
        carries_state=carries_state,
        zoneout_seeds=None if job.zoneout_seeds is None else job.zoneout_seeds.ravel(),
        h_scale=_pad(job.scaled(jnp.ones_like(job.state[0])), widest),
        vectors=jnp.concatenate([_pad(rows, widest) for rows in vectors]),
        matrices=matrices,
        scales={
            name: _pad(getattr(job.weights, name).scale.reshape(matrix.shape[1:3]), widest)
            for name, matrix in matrices.items()
            if tuning.numbers == "int8"
        },
        packed=packed,
        xs=spread_rows(groups, chunk, padded(job.x.shape[2])),
        kept=spread_rows(groups, chunk, len(plan.kept) * widest),
        temporary=spread_rows(groups, min(chunk, job.batch), len(plan.temporary) * widest),
    )


def _order(job: Job) -> Array:
    """A constant of the program that holds the kernel, so no transformation can replace it."""
    next_step, next_row = (job.batch, 1) if job.time.axis == 0 else (1, job.steps)
    if job.time.reverse:
        return jnp.array([(job.steps - 1) * next_step, -next_step, next_row], jnp.int32)
    return jnp.array([0, next_step, next_row], jnp.int32)


def _by_place(x: Array) -> Array:
    return x.reshape(-1, x.shape[2]).astype(jnp.float32)


def _widest(job: Job) -> int:
    return padded(max(job.width, job.sizes.h))


def _pad(rows: Array, width: int) -> Array:
    spare = width - rows.shape[1]
    return jnp.pad(rows, [(0, 0), (0, spare)]) if spare else rows


def _stack(job: Job, state: State) -> Array:
    return jnp.stack([_pad(part, _widest(job)) for part in jax.tree.leaves(state)], 1)


def _unstack(stacked: Array, like: State) -> State:
    parts, tree = jax.tree.flatten(like)
    return jax.tree.unflatten(tree, [stacked[:, n, : x.shape[1]] for n, x in enumerate(parts)])
