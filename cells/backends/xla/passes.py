"""The forward and backward passes over a sequence.

A step does only what depends on the step before it. All other products are made a chunk at a time,
straight from and into the caller's layout.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells.activations import activate, activate_by_tanh
from cells.backends.backward import (
    gradient_groups,
    previous_hs,
    previous_steps,
    product_gradients,
    step_pullback,
)
from cells.backends.job import Gradients, Job, Result, Saved, Wanted
from cells.backends.timeline import Index, Timeline
from cells.backends.xla.loops import over_chunks, over_steps
from cells.backends.xla.tuning import Tuning
from cells.cell import Cell, join
from cells.equations import LSTM
from cells.masking import advance, zero_unless
from cells.precision import matmul, product
from cells.weights import RecurrentWeights, State

SAVED = Timeline()

Forward = tuple[State, Array, Saved | None]  # The state, and the outputs and saved values so far.
Totals = dict[tuple[int, ...], Array]  # Gradients of one chunk's totals, by gradient group.
Backward = tuple[State, Totals, RecurrentWeights, Array]


def forward(job: Job, tuning: Tuning, save: bool) -> tuple[Result, Saved | None]:
    cell, time, width, h = job.cell, job.time, job.width, job.state[0]
    times_u = _multiplier(job.weights.recurrent, tuning, tuning.weights_first[0])
    in_chunk = time._replace(axis=0)

    def total(gates: tuple[int, ...], xw: Array, k: Index, su: Array) -> Array:
        """Neighbouring gates that sum the same terms, side by side, at step `k` of a chunk."""
        size, first = len(gates) * width, gates[0]
        sums = jnp.broadcast_to(job.weights.bias[first * width :][:size], (job.batch, size))
        if first in cell.inputs:
            sums += in_chunk.read_columns(xw, k, cell.inputs.index(first) * width, size)
        if first in cell.recurrent:
            sums += su[:, cell.recurrent.index(first) * width :][:, :size]
        return sums

    def chunk(start: Index, first: Index, carry: Forward) -> Forward:
        part = _chunk(job, start, tuning)
        xw = matmul(part.x, job.weights.input, tuning.dtype).astype(h.dtype)

        def step(k: Index, carry: Forward) -> Forward:
            def update(state: State) -> tuple[State, Array]:
                su = times_u(job.scaled(state[0]))
                gates = _activate(cell, lambda j: total((j,), xw, k, su))
                memory, h = cell.update(state[1], *gates)
                return (h, memory), su

            (old, outputs, saved), t = carry, start + k
            live, carries_state = time.read((job.live, job.carries_state), t)
            state, su = advance(update, old, cell.initial_state, live, carries_state)
            if saved is not None:
                totals = saved.totals
                for gates in _alike_neighbours(cell):
                    totals = SAVED.write(totals, t, total(gates, xw, k, su), gates[0] * width)
                saved = Saved(totals, SAVED.write(saved.memories, t, old[1]))
            return state, time.write(outputs, t, zero_unless(live, state[0])), saved

        return over_steps(step, first, tuning, carry, reverse=False)

    saved = None
    if save:
        memories = jax.tree.map(lambda m: SAVED.zeros(m, job.steps, width), job.state[1])
        saved = Saved(SAVED.zeros(h, job.steps, len(cell.gates) * width), memories)
    carry = job.state, time.zeros(h, job.steps, width, tuning.dtype), saved
    state, outputs, saved = over_chunks(chunk, job.steps, tuning.chunk, carry, reverse=False)
    return (outputs.astype(job.x.dtype), state), saved


def backward(
    job: Job, tuning: Tuning, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    """`wanted` can be ignored, because XLA drops what nothing reads."""
    cell, time, width, (d_outputs, d_state) = job.cell, job.time, job.width, cotangents
    times_u_transposed = _multiplier(job.weights.recurrent.T, tuning, tuning.weights_first[1])
    groups, in_chunk, previous = gradient_groups(cell), time._replace(axis=0), previous_steps(job)

    def chunk(start: Index, first: Index, carry: Backward) -> Backward:
        def step(k: Index, carry: tuple[State, Totals]) -> tuple[State, Totals]:
            ((d_h, d_memory), d_totals), t = carry, start + k
            d_output, live, carries_state = time.read((d_outputs, job.live, job.carries_state), t)
            gates = _activate(cell, lambda j: SAVED.read_columns(saved.totals, t, j * width, width))
            pull = step_pullback(cell, SAVED.read(saved.memories, t), gates, live, carries_state)
            d_h += zero_unless(live, d_output.astype(d_h.dtype))
            (d_h, d_memory), d_gates = pull(d_h, d_memory)
            joined = {group: join([d_gates[j] for j in group]) for group in groups}
            through_product = job.scaled(times_u_transposed(joined[cell.recurrent]))
            d_h += zero_unless(carries_state, through_product)
            return (d_h, d_memory), in_chunk.write(d_totals, k, joined)

        d_state, d_totals, d_weights, d_x = carry
        d_state, d_totals = over_steps(step, first, tuning, (d_state, d_totals), reverse=True)
        hs = previous_hs(job, outputs, time.read_span(previous, start, tuning.chunk))
        more, d_part = product_gradients(_chunk(job, start, tuning), hs, d_totals, tuning.dtype)
        d_x = time.write_span(d_x, start, d_part.swapaxes(0, time.axis))
        return d_state, d_totals, jax.tree.map(jnp.add, d_weights, more), d_x

    # The chunk that overlaps runs first, so the steps that it skips still hold these zeros.
    d_totals = {
        group: in_chunk.zeros(job.state[0], tuning.chunk, len(group) * width, tuning.dtype)
        for group in groups
    }
    d_weights, d_x = jax.tree.map(jnp.zeros_like, (job.weights, job.x))
    carry = d_state, d_totals, d_weights, d_x
    d_state, _, d_weights, d_x = over_chunks(chunk, job.steps, tuning.chunk, carry, reverse=True)
    return d_weights, d_x, d_state


def _chunk(job: Job, start: Index, tuning: Tuning) -> Job:
    """With time first, so that each step's share of a product is contiguous."""
    time = job.time
    part = job.map_steps(lambda x: time.read_span(x, start, tuning.chunk).swapaxes(0, time.axis))
    return replace(part, time=time._replace(axis=0), x=zero_unless(part.live, part.x))


def _alike_neighbours(cell: Cell) -> list[tuple[int, ...]]:
    """The gates, grouped where neighbours sum the same terms, so that one write saves them all."""
    numbers = range(len(cell.gates))
    return [
        tuple(js) for _, js in groupby(numbers, lambda j: (j in cell.inputs, j in cell.recurrent))
    ]


def _activate(cell: Cell, total: Callable[[int], Array]) -> list[Array]:
    """Each gate slices its own total: XLA does not vectorise a fusion that reads a slice twice."""
    apply = activate_by_tanh if cell == LSTM else activate
    return [apply(name, total(j)) for j, name in enumerate(cell.gates)]


def _multiplier(matrix: Array, tuning: Tuning, weights_first: bool) -> Callable[[Array], Array]:
    """The function `rows @ matrix`, with the matrix cast and laid out once, outside the loop."""
    wide, dtype, matrix = matrix.dtype, tuning.dtype, matrix.astype(tuning.dtype)
    if not weights_first:
        return lambda rows: matmul(rows, matrix, dtype).astype(wide)
    transposed = matrix.T
    return lambda rows: product("nk,bk->nb", transposed, rows, dtype).T.astype(wide)
