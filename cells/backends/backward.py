"""The parts of backpropagation through time that the fast back ends share."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int, PyTree

from cells.activations import activate_backward
from cells.backends.job import Job
from cells.cell import Cell, Memory, by_gate, join
from cells.masking import select, zero_unless
from cells.precision import product, wide_dtype
from cells.weights import RecurrentWeights, State


def step_pullback(
    cell: Cell,
    memory: Memory,
    gates: Sequence[Array],
    live: Array | None,
    carries_state: Array | None,
) -> Callable[[Array, Memory], tuple[State, list[Array]]]:
    """One step's backward pass, given the memory before it and its activated gates.

    It maps the new `(d_h, d_memory)` to the old one's, less the recurrent product's share of `d_h`,
    and to the gates' gradients before their activations.
    """
    pull = cell.pullback(select(carries_state, memory, cell.initial), *gates)

    def backward(d_h: Array, d_memory: Memory) -> tuple[State, list[Array]]:
        d_old_memory, *d_gates = pull((d_memory, d_h))
        d_totals = list(map(activate_backward, cell.gates, gates, d_gates))
        d_state: PyTree = select(live, (0.0, d_old_memory), (d_h, d_memory))
        return zero_unless(carries_state, d_state), zero_unless(live, d_totals)

    return backward


def previous_steps(job: Job) -> Int[Array, "T B 1"]:
    """For each step, where along the time axis the last live step before it lies, or -1."""
    time, shape = job.time, (job.steps, job.batch, 1)
    previous = lax.broadcasted_iota(jnp.int32, shape, 0) - 1
    if job.live is not None:
        was_live = jnp.roll(time.to_running_order(job.live), 1, 0)
        previous = lax.cummax(jnp.where(was_live, previous, -1))
    if time.reverse:
        previous = jnp.where(previous < 0, -1, job.steps - 1 - previous)
    return time.from_running_order(previous)


def previous_hs(job: Job, outputs: Array, previous: Int[Array, "T B 1"]) -> Array:
    """With time first, the `h` that came into each step, for some of the `previous_steps`."""
    hs = jnp.take_along_axis(outputs, jnp.maximum(previous, 0), job.time.axis, "promise_in_bounds")
    hs, previous = (x.swapaxes(0, job.time.axis) for x in (hs, previous))
    return job.scaled(jnp.where(previous < 0, job.state[0][None], hs.astype(job.state[0].dtype)))


def product_gradients(
    job: Job, hs: Array, d_totals: Mapping[tuple[int, ...], Array], dtype: DTypeLike
) -> tuple[RecurrentWeights, Array]:
    """The gradients of the weights and of `x`, each as one product over all of `job`'s steps.

    `hs` are its `previous_hs`. `d_totals` maps each of the `gradient_groups` to its gates'
    gradients, side by side.
    """
    d_recurrent, d_input = d_totals[job.cell.recurrent], d_totals[job.cell.inputs]
    d_bias = {
        j: d
        for group, ds in d_totals.items()
        for j, d in by_gate(group, ds.sum((0, 1), dtype=wide_dtype(ds))).items()
    }
    d_weights = (
        _outer(job.x, d_input, dtype),
        _outer(zero_unless(job.carries_state, hs), d_recurrent, dtype),
        join([d_bias[j] for j in sorted(d_bias)]),
    )
    d_x = product("tbg,dg->tbd", d_input, job.weights.input, dtype).astype(job.x.dtype)
    return RecurrentWeights(*(d.astype(job.weights.bias.dtype) for d in d_weights)), d_x


def _outer(rows: Array, d: Array, dtype: DTypeLike) -> Array:
    """The sum of outer products. einsum sorts summed axes by name, so "ab" keeps their order."""
    return product("abi,abj->ij", rows, d, dtype)


def gradient_groups(cell: Cell) -> list[tuple[int, ...]]:
    """The gates of each product, and any that have only a bias."""
    bias_only = tuple(j for j in range(len(cell.gates)) if j not in cell.recurrent + cell.inputs)
    return [group for group in dict.fromkeys([cell.recurrent, cell.inputs, bias_only]) if group]
