"""The XLA work around the kernels: the products over all steps, padding, and layout.

Kernels see arrays as [time, features, batch], because wgmma wants 64 rows and few columns. Features
are ordered (block, gate, unit), with the recurrent gates first.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from cells import reference
from cells.backward import gate_groups, gate_order, product_gradients
from cells.cell import Cell, by_gate, join
from cells.derivatives import differentiable
from cells.hopper import LANES, UNITS
from cells.hopper.cuda_only import cuda_only
from cells.job import Gradients, Job, Result
from cells.masking import select
from cells.precision import matmul


def run(cell: Cell, job: Job) -> Result:
    forward = partial(_forward, cell)
    twin = partial(reference.run, cell)
    return differentiable(lambda job: forward(job)[0], forward, partial(_backward, cell), twin)(job)


def kernel(name: str, cell: Cell) -> Any:
    from cells.hopper import kernels

    launch = getattr(kernels, name)
    return sequential_vmap(lambda first, *rest: launch(cell, cuda_only(first), *rest))


def _forward(cell: Cell, job: Job) -> tuple[Result, Any]:
    (h0, memory0), dtype = job.state, job.x.dtype
    memories0, memory_tree = jax.tree.flatten(memory0)
    from_input = by_gate(cell.inputs, matmul(job.x, job.weights.input, dtype))
    bias = by_gate(range(len(cell.gates)), job.weights.bias)
    shape = len(job.x), *h0.shape
    xw = [jnp.broadcast_to(from_input.get(j, 0) + bias[j], shape) for j in gate_order(cell)]

    hs, memories, totals, memory = kernel("forward", cell)(
        _pack(xw, "edge").astype(dtype),
        _pack_recurrent(cell, job).T,
        _pack([h0], "edge").astype(dtype),
        _pack(memories0, "edge").astype(jnp.float32),
        _pack_flags(job),
    )
    (hs,) = _unpack(hs, 1, h0)
    ran = None if job.live is None else job.live.any(0)
    h = select(
        ran, hs[-1].astype(h0.dtype), h0
    )  # The kernel rounds even an `h` that it only keeps.
    memory = jax.tree.unflatten(memory_tree, _unpack(memory.astype(h0.dtype), len(memories0), h0))
    return (hs, (h, memory)), (hs, memories, totals)


def _backward(cell: Cell, job: Job, residuals: Any, cotangents: Result) -> Gradients:
    (hs, memories, totals), (d_hs, (d_h, d_memory)) = residuals, cotangents
    h0, dtype = job.state[0], job.x.dtype
    d_memories, memory_tree = jax.tree.flatten(d_memory)

    d_totals, d_h0, d_memory0 = kernel("backward", cell)(
        _pack([d_hs.at[-1].add(d_h.astype(dtype))], "constant"),
        _pack(d_memories, "constant").astype(jnp.float32),
        memories,
        totals,
        _pack_recurrent(cell, job),
        _pack_flags(job),
    )
    d_gate = dict(zip(gate_order(cell), _unpack(d_totals, len(cell.gates), h0), strict=True))
    grouped = {group: join([d_gate[j] for j in group]) for group in gate_groups(cell)}
    h_before = jnp.concatenate([h0.astype(dtype)[None], hs[:-1]])
    d_weights, d_x = product_gradients(cell, job, h_before, grouped, dtype)
    d_state = (
        _unpack(d_h0, 1, h0)[0],
        jax.tree.unflatten(memory_tree, _unpack(d_memory0, len(d_memories), h0)),
    )
    return d_weights, d_x, jax.tree.map(lambda d: d.astype(h0.dtype), d_state)


def _pad(x: Array, axis: int, multiple: int, mode: str) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths, mode)


def _by_block(parts: Sequence[Array], mode: str) -> Array:
    """Join parts [..., H] in the order (block, part, unit), with H padded to whole blocks.

    Values are padded with copies of the last unit. A cell may be NaN at zero, and zero weights
    would not keep that from the real units.
    """
    blocks = [_pad(x, -1, UNITS, mode).reshape(*x.shape[:-1], -1, UNITS) for x in parts]
    return jnp.stack(blocks, -2).reshape(*parts[0].shape[:-1], -1)


def _pack(parts: Sequence[Array], mode: str) -> Array:
    """From parts [..., B, H] to the kernels' layout."""
    return _pad(_by_block(parts, mode), -2, LANES, mode).mT


def _unpack(packed: Array, count: int, like: Array) -> list[Array]:
    """The inverse of `_pack`, for `count` parts whose last axes are those of `like`."""
    batch, width = like.shape
    rows = packed.mT[..., :batch, :]
    blocks = rows.reshape(*rows.shape[:-1], -1, count, UNITS)
    return [blocks[..., j, :].reshape(*rows.shape[:-1], -1)[..., :width] for j in range(count)]


def _pack_recurrent(cell: Cell, job: Job) -> Array:
    columns = list(by_gate(cell.recurrent, job.weights.recurrent.astype(job.x.dtype)).values())
    return _pad(_by_block(columns, "edge"), 0, UNITS, "constant")


def _pack_flags(job: Job) -> Array:
    always = jnp.ones(job.x.shape[:2], bool)
    flags = [always if flag is None else flag[..., 0] for flag in (job.live, job.keep)]
    return _pad(jnp.stack(flags, 1).astype(jnp.float32), -1, LANES, "edge")
