"""The forward and backward passes over a sequence.

A step does only what depends on the step before it. All other products are made a chunk at a time,
straight from and into the caller's layout.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells.activations import activate, activate_by_tanh
from cells.backends.backward import gradient_groups, previous_hs, previous_steps, product_gradients
from cells.backends.job import Gradients, Job, Result, Saved, Wanted
from cells.backends.products import PROJECTION, Product, multipliers
from cells.backends.replay import step_backward
from cells.backends.timeline import Index, Timeline
from cells.backends.xla.loops import over_chunks, over_steps
from cells.backends.xla.tuning import Tuning
from cells.cell import Cell, join
from cells.masking import select, zero_unless
from cells.precision import matmul
from cells.step import Stages, Vectors, early_bias
from cells.weights import RecurrentWeights, State

SAVED = Timeline()

Forward = tuple[State, Array, Saved | None]  # The state, and the outputs and saved values so far.
ByProduct = dict[Product, Array]  # For one chunk.
# The gradients of the state, the vectors and the products' results, and what later products read.
Within = tuple[State, Vectors, ByProduct, ByProduct]
Backward = tuple[Within, RecurrentWeights, Array]


def forward(job: Job, tuning: Tuning, save: bool) -> tuple[Result, Saved | None]:
    cell, time, width, h = job.cell, job.time, job.width, job.state[0]
    times = multipliers(job, tuning.dtype, weights_first=tuning.weights_first[0])
    in_chunk, vectors, bias = time._replace(axis=0), job.vectors, early_bias(job.weights)

    def chunk(start: Index, first: Index, carry: Forward) -> Forward:
        part = _chunk(job, start, tuning)
        xw = matmul(part.x, job.weights.input, tuning.dtype).astype(h.dtype)

        def step(k: Index, carry: Forward) -> Forward:
            (old, outputs, saved), t = carry, start + k
            stages = _Products(job, times, bias, lambda *at: in_chunk.read_columns(xw, k, *at))
            new, _ = job.step.take(stages, vectors, job.conditions(t), old)
            state = select(live := time.read(job.live, t), new, old)
            if saved is not None:
                totals = saved.totals
                for gates in _alike_neighbours(cell):
                    totals = SAVED.write(totals, t, stages.joined(gates), gates[0] * width)
                saved = Saved(totals, SAVED.write(saved.memories, t, old[1]))
            return state, time.write(outputs, t, zero_unless(live, state[0])), saved

        return over_steps(step, first, tuning, carry, reverse=False)

    saved = None
    if save:
        memories = jax.tree.map(lambda m: SAVED.zeros(m, job.steps, width), job.state[1])
        saved = Saved(SAVED.zeros(h, job.steps, len(cell.gates) * width), memories)
    carry = job.state, time.zeros(h, job.steps, h.shape[1], tuning.dtype), saved
    state, outputs, saved = over_chunks(chunk, job.steps, tuning.chunk, carry, reverse=False)
    return (outputs.astype(job.x.dtype), state), saved


def backward(
    job: Job, tuning: Tuning, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    """`wanted` can be ignored, because XLA drops what nothing reads."""
    cell, time, width, (d_outputs, d_state) = job.cell, job.time, job.width, cotangents
    times = multipliers(job, tuning.dtype, transposed=True, weights_first=tuning.weights_first[1])
    in_chunk, previous, vectors = time._replace(axis=0), previous_steps(job), job.vectors

    def transposed(product: Product, d_results: list[Array]) -> Array:
        return times[product](join(d_results))

    def chunk(start: Index, first: Index, carry: Backward) -> Backward:
        hs = previous_hs(job, outputs, time.read_span(previous, start, tuning.chunk))

        def step(k: Index, carry: Within) -> Within:
            ((d_h, d_memory), d_vectors, d_results, rows), t = carry, start + k
            d_output, live = time.read((d_outputs, job.live), t)
            d_new = d_h + zero_unless(live, d_output.astype(d_h.dtype)), d_memory
            old = in_chunk.read(hs, k), SAVED.read(saved.memories, t)
            totals = [
                SAVED.read_columns(saved.totals, t, j * width, width)
                for j in range(len(cell.gates))
            ]
            given = vectors, job.conditions(t), old, totals, d_new
            d = step_backward(job.step, _Pointwise(job), transposed, *given)
            d_state, d = select(live, d.state, d_new), zero_unless(live, d)
            joined = {p: join([d.totals[j] for j in p]) if p else d.projected for p in d_results}
            written = in_chunk.write((d_results, rows), k, (joined, {p: d.rows[p] for p in rows}))
            return d_state, jax.tree.map(jnp.add, d_vectors, d.vectors), *written

        within, d_weights, d_x = carry
        within = _, _, d_results, rows = over_steps(step, first, tuning, within, reverse=True)
        part = _chunk(job, start, tuning)
        more, d_part = product_gradients(part, hs, d_results, tuning.dtype, rows)
        d_x = time.write_span(d_x, start, d_part.swapaxes(0, time.axis))
        return within, jax.tree.map(jnp.add, d_weights, more), d_x

    def room(columns: int) -> Array:
        """The chunk that overlaps runs first, so the steps that it skips still hold these zeros."""
        return in_chunk.zeros(job.state[0], tuning.chunk, columns, tuning.dtype)

    d_results = {group: room(len(group) * width) for group in gradient_groups(cell)}
    rows = {product: room(job.sizes.h) for product in cell.products[1:]}
    if job.step.projects:
        d_results[PROJECTION], rows[PROJECTION] = room(job.sizes.h), room(width)
    d_vectors = jax.tree.map(lambda v: jnp.zeros((job.batch, v.shape[1]), v.dtype), vectors)
    matrices = RecurrentWeights(*job.weights[:3], projection=job.weights.projection)
    d_weights, d_x = jax.tree.map(jnp.zeros_like, (matrices, job.x))
    carry: Backward = (d_state, d_vectors, d_results, rows), d_weights, d_x
    within, d_weights, d_x = over_chunks(chunk, job.steps, tuning.chunk, carry, reverse=True)
    return within[1].placed_in(d_weights), d_x, within[0]


def _chunk(job: Job, start: Index, tuning: Tuning) -> Job:
    """With time first, so that each step's share of a product is contiguous."""
    time = job.time
    part = job.map_steps(lambda x: time.read_span(x, start, tuning.chunk).swapaxes(0, time.axis))
    return replace(part, time=time._replace(axis=0), x=zero_unless(part.live, part.x))


def _alike_neighbours(cell: Cell) -> list[tuple[int, ...]]:
    """The gates, grouped where neighbours sum the same terms, so that one write saves them all."""

    def terms(j: int) -> list[bool]:
        return [j in group for group in (cell.inputs, *cell.products)]

    return [tuple(gates) for _, gates in groupby(range(len(cell.gates)), terms)]


@dataclass(eq=False)
class _Pointwise(Stages):
    job: Job

    def activate(self, name: str | None, total: Array) -> Array:
        return (activate_by_tanh if self.job.cell.tolerates_rounded_gates else activate)(
            name, total
        )


@dataclass(eq=False)
class _Products(_Pointwise):
    times: Mapping[Product, Callable[[Array], Array]]
    bias: Array
    read_xw: Callable[[int, int], Array]  # From a first column and a count.
    made: dict[Product, Array] = field(default_factory=dict)

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        if rows is not None:
            self.made[gates] = self.times[gates](rows)
        # Each gate slices its own total: XLA does not vectorise a fusion that reads a slice twice.
        return [self.joined((j,)) for j in gates]

    def project(self, rows: Array) -> Array:
        return self.times[PROJECTION](rows)

    def joined(self, gates: tuple[int, ...]) -> Array:
        """The totals of `_alike_neighbours`, side by side."""
        job, width, first = self.job, self.job.width, gates[0]
        size = len(gates) * width
        sums = jnp.broadcast_to(self.bias[first * width :][:size], (job.batch, size))
        if first in job.cell.inputs:
            sums += self.read_xw(job.cell.inputs.index(first) * width, size)
        for product, su in self.made.items():
            if first in product:
                sums += su[:, product.index(first) * width :][:, :size]
        return sums
