"""The parts of backpropagation through time that the fast back ends share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtyping import Array

from cells.activations import activate_backward
from cells.cell import Cell, Memory, by_gate, join
from cells.job import Job, RecurrentWeights, State
from cells.masking import select, zero_unless
from cells.precision import product, wide_dtype


def step_pullback(
    cell: Cell, memory: Memory, gates: Sequence[Array], live: Array | None, keep: Array | None
) -> Callable[[Array, Memory], tuple[State, list[Array]]]:
    """One step's backward pass, given the memory and the activated gates that `update` saw.

    It maps the new `(d_h, d_memory)` to the old one's, less the recurrent product's share of `d_h`,
    and to the gates' gradients before their activations.
    """
    pull = cell.pullback(memory, *gates)

    def backward(d_h: Array, d_memory: Memory) -> tuple[State, list[Array]]:
        d_old_memory, *d_gates = pull((d_memory, d_h))
        d_totals = list(map(activate_backward, cell.gates, gates, d_gates))
        d_state = select(live, (0.0, d_old_memory), (d_h, d_memory))
        return zero_unless(keep, d_state), zero_unless(live, d_totals)

    return backward


def product_gradients(
    cell: Cell, job: Job, h_before: Array, d_totals: Mapping[tuple[int, ...], Array], dtype: Any
) -> tuple[RecurrentWeights, Array]:
    """The gradients of the weights and of `x`, each as one product over all of `job`'s steps.

    `d_totals` maps each of the `gradient_groups` to its gates' gradients, side by side.
    """
    d_recurrent, d_input = d_totals[cell.recurrent], d_totals[cell.inputs]
    d_bias = {
        j: d
        for group, ds in d_totals.items()
        for j, d in by_gate(group, ds.sum((0, 1), dtype=wide_dtype(ds))).items()
    }
    h_before = zero_unless(job.keep, h_before)
    d_weights = RecurrentWeights(
        input=_outer(job.x, d_input, dtype),
        recurrent=_outer(h_before, d_recurrent, dtype),
        bias=join([d_bias[j] for j in sorted(d_bias)]),
    )
    return d_weights, product("tbg,dg->tbd", d_input, job.weights.input, dtype).astype(job.x.dtype)


def _outer(rows: Array, d: Array, dtype: Any) -> Array:
    """The sum of outer products. einsum sorts summed axes by name, so "ab" keeps their order."""
    return product("abi,abj->ij", rows, d, dtype)


def gradient_groups(cell: Cell) -> list[tuple[int, ...]]:
    """The gates of each product, and any that have only a bias."""
    bias_only = tuple(j for j in range(len(cell.gates)) if j not in cell.recurrent + cell.inputs)
    return [group for group in dict.fromkeys([cell.recurrent, cell.inputs, bias_only]) if group]
