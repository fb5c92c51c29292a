"""The parts of backpropagation through time that the fast back ends share."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from cells.activations import activate_backward
from cells.backends.job import Job
from cells.backends.products import PROJECTION, Product, outer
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
    """A plain step's backward pass, given the memory before it and its activated gates.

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
    return jnp.where(previous < 0, job.state[0][None], hs.astype(job.state[0].dtype))


def product_gradients(
    job: Job,
    hs: Array,
    d_results: Mapping[Product, Array],
    dtype: DTypeLike,
    later_rows: Mapping[Product, Array] | None = None,
) -> tuple[RecurrentWeights, Array]:
    """The gradients of the matrices, the early bias and `x`, each as one product over all steps.

    `hs` are the job's `previous_hs`, which its first product reads, and `later_rows` are what any
    others read. `d_results` has the gates' gradients `by_group`, and under `PROJECTION` the
    gradient of that product's result.
    """
    cell, rows = job.cell, dict(later_rows or {})
    if cell.products:
        initial_h = 0.0 if job.weights.initial is None else job.weights.initial[0][None, None]
        rows[cell.products[0]] = job.scaled(select(job.carries_state, hs, initial_h))
    d_matrices = {
        gates: outer(rows[gates], d_results[gates], dtype, len(gates), job.sizes.heads)
        for gates in cell.products
    }
    d_bias = {
        j: d
        for group in gradient_groups(cell)
        for j, d in by_gate(group, d_results[group].sum((0, 1), dtype=wide_dtype(dtype))).items()
    }
    d_weights = RecurrentWeights(
        outer(job.x, d_results[cell.inputs], dtype),
        join(list(d_matrices.values())) if d_matrices else None,
        join([d_bias[j] for j in sorted(d_bias)]),
    )
    if PROJECTION in rows:
        d_projection = outer(rows[PROJECTION], d_results[PROJECTION], dtype)
        d_weights = d_weights._replace(projection=d_projection)
    d_x = product("tbg,dg->tbd", d_results[cell.inputs], job.weights.input, dtype)
    wide = job.weights.bias.dtype
    return jax.tree.map(lambda d: d.astype(wide), d_weights), d_x.astype(job.x.dtype)


def gradients_from_totals(
    job: Job, outputs: Array, d_totals: Float[Array, "T B gates*H"]
) -> tuple[RecurrentWeights, Array]:
    """`product_gradients`, for a job in running order whose step has one product."""
    d_results = by_group(job.cell, by_gate(range(len(job.cell.gates)), d_totals))
    hs = previous_hs(job, outputs, previous_steps(job))
    return product_gradients(job, hs, d_results, job.x.dtype)


def by_group(cell: Cell, d_totals: Sequence[Array] | Mapping[int, Array]) -> dict[Product, Array]:
    """Each gate's gradient, side by side with the others of each of its `gradient_groups`."""
    return {group: join([d_totals[j] for j in group]) for group in gradient_groups(cell)}


def gradient_groups(cell: Cell) -> list[tuple[int, ...]]:
    """The gates of each product, and any that have only a bias."""
    bias_only = tuple(j for j in range(len(cell.gates)) if j not in cell.recurrent + cell.inputs)
    return [group for group in dict.fromkeys([*cell.products, cell.inputs, bias_only]) if group]
