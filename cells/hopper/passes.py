"""The passes around the kernels, with the products that are made for all steps at once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from cells import reference
from cells.backward import gradient_groups, product_gradients
from cells.cell import Cell, by_gate, join
from cells.derivatives import differentiable
from cells.hopper.cuda_only import cuda_only
from cells.hopper.layout import gate_order, pack, pack_flags, pack_recurrent, unpack
from cells.job import Gradients, Job, Result, Wanted
from cells.masking import select
from cells.precision import matmul


def run(cell: Cell, job: Job) -> Result:
    forward = partial(_forward, cell)
    twin = partial(reference.scan, cell)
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
        pack(xw, "edge").astype(dtype),
        pack_recurrent(cell, job).T,
        pack([h0], "edge").astype(dtype),
        pack(memories0, "edge").astype(jnp.float32),
        pack_flags(job),
    )
    (hs,) = unpack(hs, 1, h0)
    ran = None if job.live is None else job.live.any(0)
    h = select(
        ran, hs[-1].astype(h0.dtype), h0
    )  # The kernel rounds even an `h` that it only keeps.
    memory = jax.tree.unflatten(memory_tree, unpack(memory.astype(h0.dtype), len(memories0), h0))
    return (hs, (h, memory)), (hs, memories, totals)


def _backward(cell: Cell, job: Job, residuals: Any, cotangents: Result, _: Wanted) -> Gradients:
    (hs, memories, totals), (d_hs, (d_h, d_memory)) = residuals, cotangents
    h0, dtype = job.state[0], job.x.dtype
    d_memories, memory_tree = jax.tree.flatten(d_memory)

    d_totals, d_h0, d_memory0 = kernel("backward", cell)(
        pack([d_hs.at[-1].add(d_h.astype(dtype))], "constant"),
        pack(d_memories, "constant").astype(jnp.float32),
        memories,
        totals,
        pack_recurrent(cell, job),
        pack_flags(job),
    )
    d_gate = dict(zip(gate_order(cell), unpack(d_totals, len(cell.gates), h0), strict=True))
    grouped = {group: join([d_gate[j] for j in group]) for group in gradient_groups(cell)}
    h_before = jnp.concatenate([h0.astype(dtype)[None], hs[:-1]])
    d_weights, d_x = product_gradients(cell, job, h_before, grouped, dtype)
    d_state = (
        unpack(d_h0, 1, h0)[0],
        jax.tree.unflatten(memory_tree, unpack(d_memory0, len(d_memories), h0)),
    )
    return d_weights, d_x, jax.tree.map(lambda d: d.astype(h0.dtype), d_state)
