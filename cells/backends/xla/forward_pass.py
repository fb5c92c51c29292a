"""The forward pass over a sequence."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import jax
from jax import lax
from jaxtyping import Array, PyTree

from cells.backends.job import Job, Result, Saved
from cells.backends.products import multipliers
from cells.backends.timeline import Index, Timeline
from cells.backends.xla.loops import Chunk, over_chunks, write
from cells.backends.xla.stages import Products
from cells.backends.xla.tuning import Tuning
from cells.cell import Cell, join
from cells.masking import select, zero_unless
from cells.precision import matmul
from cells.step import early_bias
from cells.weights import State

SAVED = Timeline()

Stored = tuple[Array, Saved | None]  # The outputs and the saved values so far.


def forward(job: Job, tuning: Tuning, save: bool) -> tuple[Result, Saved | None]:
    cell, time, width, h = job.cell, job.time, job.width, job.state[0]
    times = multipliers(job, tuning.dtype, weights_first=tuning.weights_first[0])
    in_chunk, vectors, bias = time._replace(axis=0), job.vectors, early_bias(job.weights)
    if tuning.barriers and job.batch == 1:
        # The product is then a reduction, which XLA would cut into one for each gate.
        times = {p: partial(_behind_barrier, multiply) for p, multiply in times.items()}

    def totals_to_save(stages: Products) -> dict[int, list[Array]]:
        """Neighbouring parts, by their first column."""
        if not tuning.barriers:
            return {gates[0] * width: [stages.joined(gates)] for gates in _alike_neighbours(cell)}
        # With the state's shape, they are results of the kernel that makes it.
        gates = [stages.joined((j,)) for j in range(len(cell.gates))]
        return {0: lax.optimization_barrier(gates)}

    def run(chunk: Chunk, carry: tuple[State, Stored]) -> tuple[State, Stored]:
        xw = matmul(chunk.part().x, job.weights.input, tuning.dtype).astype(h.dtype)

        def step(k: Index, old: State) -> tuple[State, PyTree]:
            stages = Products(job, times, bias, lambda *at: in_chunk.read_columns(xw, k, *at))
            new, _ = job.step.take(stages, vectors, job.conditions(chunk.start + k), old)
            h, memory = select(live := chunk.live(k), new, old)
            # Not around `h`, or casting it for the next product would be a launch of its own.
            memory = lax.optimization_barrier(memory) if tuning.barriers else memory
            totals = totals_to_save(stages) if save else {}
            return (h, memory), (zero_unless(live, h), totals, old[1] if save else None)

        def store(k: Index, values: PyTree, stored: Stored) -> Stored:
            (output, by_column, memory), (outputs, saved), t = values, stored, chunk.start + k
            if saved is not None:
                totals = saved.totals
                for column, parts in by_column.items():
                    totals = write(SAVED, totals, t, join(parts), column)
                saved = Saved(totals, write(SAVED, saved.memories, t, memory))
            return write(time, outputs, t, output), saved

        return chunk.over_steps(step, store, *carry)

    saved = None
    if save:
        memories = jax.tree.map(lambda m: SAVED.zeros(m, job.steps, width), job.state[1])
        saved = Saved(SAVED.zeros(h, job.steps, len(cell.gates) * width), memories)
    carry = job.state, (time.zeros(h, job.steps, h.shape[1], tuning.dtype), saved)
    state, (outputs, saved) = over_chunks(run, job, tuning, carry, reverse=False)
    return (outputs.astype(job.x.dtype), state), saved


def _behind_barrier(multiply: Callable[[Array], Array], rows: Array) -> Array:
    return lax.optimization_barrier(multiply(rows))


def _alike_neighbours(cell: Cell) -> list[tuple[int, ...]]:
    """The gates, grouped where neighbours sum the same terms, so that one write saves them all."""

    def terms(j: int) -> list[bool]:
        return [j in group for group in (cell.inputs, *cell.products)]

    return [tuple(gates) for _, gates in groupby(range(len(cell.gates)), terms)]
