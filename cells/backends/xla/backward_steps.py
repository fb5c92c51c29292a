"""One step of the backward pass: plainly, or arranged so that a GPU launches one kernel for it."""

from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from cells.backends.backward import by_group
from cells.backends.job import Job
from cells.backends.products import PROJECTION, Product, multipliers
from cells.backends.replay import StepGradients, Transposed, step_backward
from cells.backends.xla.stages import Pointwise
from cells.backends.xla.tuning import Tuning
from cells.cell import join
from cells.masking import select, zero_unless
from cells.precision import product
from cells.step import Conditions, Vectors
from cells.weights import State

ALIGNMENT = 16  # Tensor cores sum over multiples of this.

Tree = TypeVar("Tree")
ByProduct = dict[Product, Array]
Carried = tuple[State, Vectors]  # Their gradients so far, with a row for each sequence.


class BackwardStep:
    """For any step. Only `InOneKernel` keeps copies, so here the methods for them do nothing."""

    def __init__(self, job: Job, tuning: Tuning) -> None:
        self.job, self.vectors, self.stages = job, job.vectors, Pointwise(job)
        self._times = multipliers(
            job, tuning.dtype, transposed=True, weights_first=tuning.weights_first[1]
        )

    def take(self, carried: Carried, live: Array | None, *given: PyTree) -> tuple[Carried, PyTree]:
        """Go back through a step, given its conditions, old state, totals and output's gradient."""
        cell = self.job.cell
        carried, d = self._replay(lambda p, ds: self._times[p](join(ds)), carried, live, *given)
        d_results = by_group(cell, d.totals)
        d_results |= {PROJECTION: d.projected} if self.job.step.projects else {}
        return carried, (d_results, {p: d.rows[p] for p in d.rows if p not in cell.products[:1]})

    def by_product(self, values: PyTree) -> tuple[ByProduct, ByProduct]:
        """From what `take` returns: the products' gradients, and the rows that later ones read."""
        return values

    def with_copies(self, tree: Tree) -> Tree:
        return tree

    def one_copy(self, tree: Tree) -> Tree:
        return tree

    def _replay(
        self, transposed: Transposed, carried: Carried, live: Array | None, *given: PyTree
    ) -> tuple[Carried, StepGradients]:
        ((d_h, d_memory), d_vectors), (conditions, old, totals, d_output) = carried, given
        d_new = d_h + d_output, d_memory
        d = step_backward(
            self.job.step, self.stages, transposed, self.vectors, conditions, old, totals, d_new
        )
        d_state, d = select(live, d.state, d_new), zero_unless(live, d)
        return (d_state, jax.tree.map(jnp.add, d_vectors, d.vectors)), d


class InOneKernel(BackwardStep):
    """For a step that is one dense product and pointwise equations.

    The equations yield the state's gradient, `[B, H]`, and the product's operand, `[B, gates * H]`,
    and XLA fuses results only if they have one shape. So here every array has a copy of each unit
    for each recurrent gate, side by side, and copy `j` yields gate `j`. A small step leaves enough
    threads idle for that.

    The product is made in parts, which the next step's kernel adds. With `parts_in_rows`, each
    part's columns lie below the last one's, so that an array is `[parts * B, gates * H / parts]`.
    """

    def __init__(self, job: Job, tuning: Tuning) -> None:
        self.job, self.dtype = job, tuning.dtype
        self._copies, self._parts = len(job.cell.recurrent), tuning.partial_sums
        self._bands = self._parts if tuning.parts_in_rows else 1  # Of B rows each.
        self._columns = self._copies * job.width
        self._padding = -self._columns % (ALIGNMENT * self._parts)
        every_row = partial(jnp.broadcast_to, shape=(job.batch, job.width))
        self.vectors = self.with_copies(jax.tree.map(every_row, job.vectors))
        by_gate = job.weights.recurrent.astype(tuning.dtype).reshape(job.width, -1, job.width)
        rows = jnp.pad(by_gate.T.reshape(self._columns, -1), [(0, self._padding), (0, 0)])
        self._matrix = rows.reshape(self._parts, -1, job.width)
        self.stages = Pointwise(job, unit_numbers=self._column_numbers() // self._copies)

    def take(self, carried: Carried, live: Array | None, *given: PyTree) -> tuple[Carried, PyTree]:
        (carries_state, h_scale, seed), *arrays = given
        live, carries_state, seed = jax.tree.map(self._for_each_band, (live, carries_state, seed))
        conditions = Conditions(carries_state, self.with_copies(h_scale), seed)
        # The product's share of the gradient is added below, behind the barrier.
        carried, d = self._replay(
            lambda _, ds: jnp.zeros_like(ds[0]),
            carried,
            live,
            conditions,
            *self.with_copies(arrays),
        )
        others = {j: d_total.astype(self.dtype) for j, d_total in enumerate(d.totals)}
        operand = self._interleave([others.pop(j) for j in self.job.cell.recurrent])
        carried, operand, others = lax.optimization_barrier((carried, operand, others))
        return self._add_product(carried, conditions, operand), (operand, others)

    def by_product(self, values: PyTree) -> tuple[ByProduct, ByProduct]:
        (operand, others), cell = values, self.job.cell
        d_totals = {j: self.one_copy(operand, copy) for copy, j in enumerate(cell.recurrent)}
        d_totals |= self.one_copy(others)
        return by_group(cell, d_totals), {}

    def with_copies(self, tree: Tree) -> Tree:
        def each(x: Array) -> Array:
            x = jnp.pad(jnp.repeat(x, self._copies, 1), [(0, 0), (0, self._padding)])
            return lax.collapse(x.reshape(len(x), self._bands, -1).swapaxes(0, 1), 0, 2)

        return jax.tree.map(each, tree)

    def one_copy(self, tree: Tree, copy: int = 0) -> Tree:
        def each(x: Array) -> Array:
            x = x.reshape(*x.shape[:-2], self._bands, -1, x.shape[-1]).swapaxes(-3, -2)
            return lax.slice_in_dim(lax.collapse(x, -2), copy, self._columns, self._copies, -1)

        return jax.tree.map(each, tree)

    def _for_each_band(self, flag: Array) -> Array:
        return flag if flag.ndim == 0 else jnp.tile(flag, (self._bands, 1))

    def _column_numbers(self) -> Array:
        shape = self._bands * self.job.batch, (self._columns + self._padding) // self._bands
        row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(2))
        return row // self.job.batch * shape[1] + column

    def _interleave(self, gates: list[Array]) -> Array:
        column, result = self._column_numbers(), gates[0]
        for j in range(1, self._copies):
            result = jnp.where(column % self._copies == j, gates[j], result)
        # The equations may give NaN in the padding.
        return zero_unless(column < self._columns if self._padding else None, result)

    def _add_product(self, carried: Carried, conditions: Conditions, operand: Array) -> Carried:
        """Its gradient goes to the old `h`, or after a reset to the learned initial one."""
        (d_h, d_memory), d_vectors = carried
        order = "sbk" if self._bands > 1 else "bsk"
        parts = operand.reshape(
            [{"s": self._parts, "b": self.job.batch, "k": -1}[a] for a in order]
        )
        results = product(f"{order},sku->sbu", parts, self._matrix, self.dtype).astype(d_h.dtype)
        sums = self.with_copies(list(results))
        if conditions.h_scale is not None:
            sums = [part * conditions.h_scale for part in sums]
        # One at a time: XLA would make their own sum without copies, in another launch.
        d_h = select(conditions.carries_state, sum(sums, d_h), d_h)
        if d_vectors.initial is not None:
            d_first, d_rest = d_vectors.initial
            d_first = select(conditions.carries_state, d_first, sum(sums, d_first))
            d_vectors = d_vectors._replace(initial=(d_first, d_rest))
        return (d_h, d_memory), d_vectors
