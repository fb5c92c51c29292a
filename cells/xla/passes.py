"""The forward and backward passes over a sequence.

A step does only what depends on the step before it. All other products are made a chunk at a time,
straight from and into the caller's layout.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cells.activations import TANH_SCALE, activate, from_tanh
from cells.backward import gradient_groups, product_gradients, step_pullback
from cells.cell import Cell, Memory, by_gate, join
from cells.equations import LSTM
from cells.job import Gradients, Job, Result, State, Wanted
from cells.masking import advance, zero_unless
from cells.precision import matmul, product
from cells.timeline import Timeline
from cells.xla.loops import over_chunks, over_steps
from cells.xla.tuning import Tuning

SAVED = Timeline()  # Only single steps read the saved gates and memories, so time comes first.


class Residuals(NamedTuple):
    hs: Array  # After each step, dead ones too, laid out like `x`.
    memories: Memory  # As each step's `update` saw them.
    runs: list[Array]  # Each run of gates, as `squash` returns it.


def forward(
    cell: Cell, time: Timeline, tuning: Tuning, job: Job, *, save: bool
) -> tuple[Result, Residuals]:
    # A run that is not saved gets fused into its readers, and XLA then fails to vectorise it.
    runs = _runs(cell) if save else [(j,) for j in range(len(cell.gates))]
    steps, h = job.x.shape[time.axis], job.state[0]
    (batch, width), local = h.shape, time._replace(axis=0)
    times_u = _multiplier(job.weights.recurrent, tuning.dtype, tuning.weights_first[0])

    def squash(run: tuple[int, ...], xw: Array, k: Any, su: Array) -> Array:
        """One activation serves a whole run, and its result is saved with one write."""
        size, head = len(run) * width, run[0]
        total = jnp.broadcast_to(job.weights.bias[head * width :][:size], (batch, size))
        if head in cell.inputs:
            total += local.read_columns(xw, k, cell.inputs.index(head) * width, size)
        if head in cell.recurrent:
            total += su[:, cell.recurrent.index(head) * width :][:, :size]
        if cell != LSTM:
            return activate(cell.gates[head], total)
        scales = np.array([TANH_SCALE[cell.gates[j]] for j in run], total.dtype)
        return jnp.tanh(total * (scales[0] if len(set(scales)) == 1 else scales.repeat(width)))

    def chunk(start: Any, first: Any, carry: Any) -> Any:
        xw = matmul(_chunk(job, time, start, tuning).x, job.weights.input, tuning.dtype)

        def step(k: Any, carry: Any) -> Any:
            def update(state: State) -> tuple[State, Any]:
                h, memory = state
                su = times_u(job.scaled(h))
                squashed = [squash(run, xw, k, su) for run in runs]
                gates = _gates(cell, runs, squashed)
                new_memory, h = cell.update(memory, *gates)
                return (h, new_memory), (memory, squashed) if save else ((), [])

            (state, hs, saved), t = carry, start + k
            live, keep = time.read((job.live, job.keep), t)
            state, new = advance(update, state, cell.initial_state, live, keep)
            output = state[0] if save else zero_unless(live, state[0])
            return state, time.write(hs, t, output), SAVED.write(saved, t, new)

        return over_steps(step, first, tuning, carry, reverse=False)

    saved: Any = (), []
    if save:
        memories = jax.tree.map(lambda m: SAVED.blank(m, steps, width), job.state[1])
        saved = memories, [SAVED.blank(h, steps, len(run) * width) for run in runs]
    carry = job.state, time.blank(h, steps, width, tuning.dtype), saved
    state, hs, saved = over_chunks(chunk, steps, tuning.chunk, carry, reverse=False)
    outputs = zero_unless(job.live, hs) if save else hs
    return (outputs.astype(job.x.dtype), state), Residuals(hs, *saved)


def backward(
    cell: Cell,
    time: Timeline,
    tuning: Tuning,
    job: Job,
    saved: Residuals,
    cotangents: Result,
    _: Wanted,
) -> Gradients:
    steps, h, (d_hs, d_state) = job.x.shape[time.axis], job.state[0], cotangents
    width, groups, local = h.shape[1], gradient_groups(cell), time._replace(axis=0)
    times_u_transposed = _multiplier(job.weights.recurrent.T, tuning.dtype, tuning.weights_first[1])

    def chunk(start: Any, first: Any, carry: Any) -> Any:
        def step(k: Any, carry: Any) -> Any:
            ((d_h, d_memory), d_totals), t = carry, start + k
            d_output, live, keep = time.read((d_hs, job.live, job.keep), t)
            gates = [
                _gate(cell, j, SAVED.read_columns(squashed, t, place * width, width))
                for run, squashed in zip(_runs(cell), saved.runs, strict=True)
                for place, j in enumerate(run)
            ]
            pull = step_pullback(cell, SAVED.read(saved.memories, t), gates, live, keep)
            (d_h, d_memory), d_gates = pull(d_h + zero_unless(live, d_output), d_memory)
            joined = {group: join([d_gates[j] for j in group]) for group in groups}
            d_h += zero_unless(keep, job.scaled(times_u_transposed(joined[cell.recurrent])))
            return (d_h, d_memory), local.write(d_totals, k, joined)

        d_state, d_totals, d_weights, d_x = carry
        d_state, d_totals = over_steps(step, first, tuning, (d_state, d_totals), reverse=True)
        h_first = jnp.where(start == 0, h, time.read(saved.hs, jnp.maximum(start - 1, 0)))
        hs = time.read_span(saved.hs, start, tuning.chunk).swapaxes(0, time.axis)
        part, h_before = _chunk(job, time, start, tuning), job.scaled(local.delay(hs, h_first))
        more, d_part = product_gradients(cell, part, h_before, d_totals, tuning.dtype)
        d_weights = jax.tree.map(jnp.add, d_weights, more)
        return (
            d_state,
            d_totals,
            d_weights,
            time.write_span(d_x, start, d_part.swapaxes(0, time.axis)),
        )

    # The chunk that overlaps runs first, so the steps that it skips still hold these zeros.
    d_totals = {
        group: local.blank(h, tuning.chunk, len(group) * width, tuning.dtype) for group in groups
    }
    carry = d_state, d_totals, *jax.tree.map(jnp.zeros_like, (job.weights, job.x))
    d_state, _, d_weights, d_x = over_chunks(chunk, steps, tuning.chunk, carry, reverse=True)
    return d_weights, d_x, d_state


def saved_gates(cell: Cell, saved: Residuals) -> list[Array]:
    """Each activated gate, for all steps in running order."""
    return _gates(cell, _runs(cell), saved.runs)


def _chunk(job: Job, time: Timeline, start: Any, tuning: Tuning) -> Job:
    """With time first, so that each step's share of a product is contiguous."""
    part = job.map_steps(lambda x: time.read_span(x, start, tuning.chunk).swapaxes(0, time.axis))
    return part._replace(x=zero_unless(part.live, part.x))


def _runs(cell: Cell) -> list[tuple[int, ...]]:
    """Neighbouring gates that sum the same terms and share an activation; for an LSTM, a tanh."""

    def kind(j: int) -> tuple[Any, ...]:
        return j in cell.inputs, j in cell.recurrent, "tanh" if cell == LSTM else cell.gates[j]

    return [tuple(run) for _, run in groupby(range(len(cell.gates)), kind)]


def _gates(cell: Cell, runs: Sequence[tuple[int, ...]], squashed: list[Array]) -> list[Array]:
    parts = (by_gate(run, joined) for run, joined in zip(runs, squashed, strict=True))
    return [_gate(cell, j, x) for part in parts for j, x in part.items()]


def _gate(cell: Cell, j: int, squashed: Array) -> Array:
    return from_tanh(cell.gates[j], squashed) if cell == LSTM else squashed


def _multiplier(matrix: Array, dtype: Any, weights_first: bool) -> Any:
    """The function `rows @ matrix`, with the matrix cast and laid out once, outside the loop."""
    matrix = matrix.astype(dtype)
    if not weights_first:
        return lambda rows: matmul(rows, matrix, dtype)
    transposed = matrix.T
    return lambda rows: product("nk,bk->nb", transposed, rows, dtype).T
