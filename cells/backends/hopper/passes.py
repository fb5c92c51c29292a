"""The passes around the kernels, with the products that are made for all steps at once."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from cells.backends.backward import gradients_from_totals
from cells.backends.hopper.layout import (
    from_gate_order,
    pack,
    pack_flags,
    pack_recurrent,
    to_gate_order,
    unpack,
)
from cells.backends.job import Gradients, Job, Result, Saved, Wanted
from cells.cell import Cell, Memory, by_gate, join
from cells.masking import select, zero_unless
from cells.precision import matmul


def kernel(name: str, cell: Cell) -> Callable[..., list[Array]]:
    from cells.backends.hopper import kernels  # Pallas is slow to import.

    return sequential_vmap(partial(getattr(kernels, name), cell))


def forward(job: Job, tuning: None, save: bool) -> tuple[Result, Saved | None]:
    time, job = job.time, job.in_running_order()
    cell, (h0, memory0), dtype = job.cell, job.state, job.x.dtype
    from_input = by_gate(cell.inputs, matmul(job.x, job.weights.input, dtype))
    bias = by_gate(range(len(cell.gates)), job.weights.bias[None, None])
    shape = job.steps, *h0.shape
    xw = join([jnp.broadcast_to(from_input.get(j, 0) + bias[j], shape) for j in bias])

    hs, memories, totals, memory = kernel("forward", cell)(
        pack(to_gate_order(cell, xw), job, "edge").astype(dtype),
        pack_recurrent(job).T,
        pack(h0, job, "edge").astype(dtype),
        _pack_memory(memory0, job, "edge"),
        pack_flags(job),
    )
    hs = unpack(hs, job)
    # The kernel rounds even an `h` that it only keeps.
    h = select(None if job.live is None else job.live.any(0), hs[-1].astype(h0.dtype), h0)
    outputs = time.from_running_order(zero_unless(job.live, hs))
    totals = from_gate_order(cell, unpack(totals, job)).astype(h0.dtype)
    saved = Saved(totals, _unpack_memory(memories, job))
    return (outputs, (h, _unpack_memory(memory, job))), saved if save else None


def backward(
    job: Job, tuning: None, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    time, job, (d_outputs, (d_h, d_memory)) = job.time, job.in_running_order(), cotangents
    cell, dtype = job.cell, job.x.dtype
    d_hs = zero_unless(job.live, time.to_running_order(d_outputs))

    d_totals, d_h0, d_memory0 = kernel("backward", cell)(
        pack(d_hs.at[-1].add(d_h.astype(dtype)), job, "constant"),
        _pack_memory(d_memory, job, "constant"),
        _pack_memory(saved.memories, job, "edge"),
        pack(to_gate_order(cell, saved.totals.astype(dtype)), job, "edge"),
        pack_recurrent(job),
        pack_flags(job),
    )
    d_totals = from_gate_order(cell, unpack(d_totals, job))
    d_weights, d_x = gradients_from_totals(job, time.to_running_order(outputs), d_totals)
    d_state = unpack(d_h0, job), _unpack_memory(d_memory0, job)
    return d_weights, time.from_running_order(d_x), d_state


def _pack_memory(memory: Memory, job: Job, mode: str) -> Array:
    return pack(join(jax.tree.leaves(memory)), job, mode)


def _unpack_memory(packed: Array, job: Job) -> Memory:
    tree: Memory = jax.tree.structure(job.state[1])
    return jax.tree.unflatten(tree, jnp.split(unpack(packed, job), tree.num_leaves, axis=-1))
