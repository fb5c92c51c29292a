"""The backward pass over a sequence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells.backends.backward import gradient_groups, previous_hs, previous_steps, product_gradients
from cells.backends.job import Gradients, Job, Result, Saved, Wanted
from cells.backends.products import PROJECTION
from cells.backends.timeline import Index
from cells.backends.xla.backward_steps import BackwardStep, ByProduct, Carried, InOneKernel
from cells.backends.xla.forward_pass import SAVED
from cells.backends.xla.loops import Chunk, over_chunks, write
from cells.backends.xla.tuning import Tuning
from cells.masking import zero_unless
from cells.weights import RecurrentWeights

Stored = tuple[ByProduct, ByProduct]  # For a chunk: its products' gradients, and later ones' rows.
Carry = tuple[Carried, Stored, RecurrentWeights, Array]


def backward(
    job: Job, tuning: Tuning, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    """`wanted` can be ignored, because XLA drops what nothing reads."""
    cell, time, width, (d_outputs, d_state) = job.cell, job.time, job.width, cotangents
    in_chunk, previous = time._replace(axis=0), previous_steps(job)
    back = (InOneKernel if tuning.partial_sums else BackwardStep)(job, tuning)

    def run(chunk: Chunk, carry: Carry) -> Carry:
        hs = previous_hs(job, outputs, time.read_span(previous, chunk.start, tuning.chunk))

        def step(k: Index, carried: Carried) -> tuple[Carried, PyTree]:
            t, live, gates = chunk.start + k, chunk.live(k), range(len(cell.gates))
            old = in_chunk.read(hs, k), SAVED.read(saved.memories, t)
            totals = [SAVED.read_columns(saved.totals, t, j * width, width) for j in gates]
            d_output = zero_unless(live, time.read(d_outputs, t).astype(hs.dtype))
            return back.take(carried, live, job.conditions(t), old, totals, d_output)

        def store(k: Index, values: PyTree, stored: Stored) -> Stored:
            return write(in_chunk, stored, k, back.by_product(values))

        carried, stored, d_weights, d_x = carry
        carried, stored = chunk.over_steps(step, store, carried, stored)
        more, d_part = product_gradients(chunk.part(), hs, stored[0], tuning.dtype, stored[1])
        d_x = time.write_span(d_x, chunk.start, d_part.swapaxes(0, time.axis))
        return carried, stored, jax.tree.map(jnp.add, d_weights, more), d_x

    def buffer(columns: int) -> Array:
        """The chunk that overlaps runs first, so the steps that it skips still hold these zeros."""
        return in_chunk.zeros(job.state[0], tuning.chunk, columns, tuning.dtype)

    d_results = {group: buffer(len(group) * width) for group in gradient_groups(cell)}
    rows = {product: buffer(job.sizes.h) for product in cell.products[1:]}
    if job.step.projects:
        d_results[PROJECTION], rows[PROJECTION] = buffer(job.sizes.h), buffer(width)
    d_vectors = jax.tree.map(lambda v: jnp.zeros((job.batch, v.shape[1]), v.dtype), job.vectors)
    matrices = RecurrentWeights(*job.weights[:3], projection=job.weights.projection)
    d_weights, d_x = jax.tree.map(jnp.zeros_like, (matrices, job.x))
    carry: Carry = back.with_copies((d_state, d_vectors)), (d_results, rows), d_weights, d_x
    carried, _, d_weights, d_x = over_chunks(run, job, tuning, carry, reverse=True)
    d_state, d_vectors = back.one_copy(carried)
    return d_vectors.placed_in(d_weights), d_x, d_state
