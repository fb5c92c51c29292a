"""The forward and backward passes over a sequence.

A step does only what depends on the step before it. All other products are made a chunk at a time.
"""

from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cells.activations import TANH_SCALE, from_tanh
from cells.backward import gate_groups, product_gradients, step_pullback
from cells.cell import Cell, Memory, by_gate, join
from cells.job import Gradients, Job, Result, State
from cells.masking import advance, zero_unless
from cells.precision import matmul, product
from cells.xla.loops import blank, over_chunks, over_steps, read, read_chunk, read_columns, write
from cells.xla.tuning import Tuning


class Residuals(NamedTuple):
    hs: Float[Array, "T+1 B H"]  # The given `h`, then the one after each step.
    memories: Memory  # As each step's `update` saw them.
    runs: list[Array]  # Each run of gates, after its tanh.


def forward(cell: Cell, tuning: Tuning, job: Job, *, save: bool) -> tuple[Result, Residuals]:
    (steps, batch, _), h = job.x.shape, job.state[0]
    width, runs = h.shape[1], _runs(cell)
    times_u = _multiplier(job.weights.recurrent, tuning.dtype, tuning.weights_first[0])

    def squash(run: tuple[int, ...], xw: Array, k: Any, su: Array) -> Array:
        """One tanh for a whole run is several times faster on a CPU than one for each gate."""
        size, head = len(run) * width, run[0]
        total = jnp.broadcast_to(job.weights.bias[head * width :][:size], (batch, size))
        if head in cell.inputs:
            total += read_columns(xw, k, cell.inputs.index(head) * width, size)
        if head in cell.recurrent:
            total += su[:, cell.recurrent.index(head) * width :][:, :size]
        if cell.gates[head] is None:
            return total
        scale = np.repeat([TANH_SCALE[cell.gates[j]] for j in run], width).astype(total.dtype)
        return jnp.tanh(total * scale)

    def chunk(start: Any, first: Any, carry: Any) -> Any:
        x = read_chunk(job.x, start, tuning.chunk)
        xw = matmul(x, job.weights.input, tuning.dtype)

        def step(k: Any, carry: Any) -> Any:
            def update(state: State) -> tuple[State, Any]:
                h, memory = state
                su = times_u(job.scaled(h))
                squashed = [squash(run, xw, k, su) for run in runs]
                gates = [
                    from_tanh(cell.gates[j], part)
                    for run, joined in zip(runs, squashed, strict=True)
                    for j, part in by_gate(run, joined).items()
                ]
                new_memory, h = cell.update(memory, *gates)
                return (h, new_memory), (memory, squashed) if save else ((), [])

            (state, hs, saved), t = carry, start + k
            state, new = advance(update, state, cell.initial_state, *read((job.live, job.keep), t))
            return state, write(hs, t + 1, state[0]), write(saved, t, new)

        return over_steps(step, first, tuning, carry, reverse=False)

    hs = write(blank(h, (steps + 1, batch, width), tuning.dtype), 0, h)
    saved: Any = (), []
    if save:
        memories = jax.tree.map(lambda m: blank(m, (steps, *m.shape)), job.state[1])
        saved = memories, [blank(h, (steps, batch, len(run) * width)) for run in runs]
    state, hs, saved = over_chunks(
        chunk, steps, tuning.chunk, (job.state, hs, saved), reverse=False
    )
    return (hs[1:].astype(job.x.dtype), state), Residuals(hs, *saved)


def backward(cell: Cell, tuning: Tuning, job: Job, saved: Residuals, cotangents: Any) -> Gradients:
    (steps, batch, _), (d_hs, d_state) = job.x.shape, cotangents
    width, groups = d_hs.shape[2], gate_groups(cell)
    times_u_transposed = _multiplier(job.weights.recurrent.T, tuning.dtype, tuning.weights_first[1])

    def chunk(start: Any, first: Any, carry: Any) -> Any:
        def step(k: Any, carry: Any) -> Any:
            ((d_h, d_memory), d_totals), t = carry, start + k
            memory, d_output, live, keep = read((saved.memories, d_hs, job.live, job.keep), t)
            gates = [
                from_tanh(cell.gates[j], read_columns(squashed, t, place * width, width))
                for run, squashed in zip(_runs(cell), saved.runs, strict=True)
                for place, j in enumerate(run)
            ]
            pull = step_pullback(cell, memory, gates, live, keep)
            (d_h, d_memory), d_gates = pull(d_h + d_output, d_memory)
            joined = [join([d_gates[j] for j in group]) for group in groups]
            d_h += zero_unless(keep, job.scaled(times_u_transposed(joined[0])))
            return (d_h, d_memory), write(d_totals, k, joined)

        d_state, d_totals, d_weights, d_x = carry
        d_state, d_totals = over_steps(step, first, tuning, (d_state, d_totals), reverse=True)
        more, d_chunk = product_gradients(
            cell,
            job.map_steps(lambda x: read_chunk(x, start, tuning.chunk)),
            read_chunk(saved.hs, start, tuning.chunk),
            dict(zip(groups, d_totals, strict=True)),
            tuning.dtype,
        )
        return d_state, d_totals, jax.tree.map(jnp.add, d_weights, more), write(d_x, start, d_chunk)

    # The chunk that overlaps runs first, so the rows that it skips still hold these zeros.
    d_totals = [blank(d_hs, (tuning.chunk, batch, len(g) * width), tuning.dtype) for g in groups]
    carry = d_state, d_totals, *jax.tree.map(jnp.zeros_like, (job.weights, job.x))
    d_state, _, d_weights, d_x = over_chunks(chunk, steps, tuning.chunk, carry, reverse=True)
    return d_weights, d_x, d_state


def _runs(cell: Cell) -> list[tuple[int, ...]]:
    """Neighbouring gates that sum the same terms, and of which all or none are activated."""

    def kind(j: int) -> tuple[bool, ...]:
        return j in cell.inputs, j in cell.recurrent, cell.gates[j] is None

    return [tuple(run) for _, run in groupby(range(len(cell.gates)), kind)]


def _multiplier(matrix: Array, dtype: Any, weights_first: bool) -> Any:
    """The function `rows @ matrix`, with the matrix cast and laid out once, outside the loop."""
    matrix = matrix.astype(dtype)
    if not weights_first:
        return lambda rows: matmul(rows, matrix, dtype)
    transposed = matrix.T
    return lambda rows: product("nk,bk->nb", transposed, rows, dtype).T
