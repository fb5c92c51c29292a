"""The backward kernel. It undoes a chunk's steps, and then makes that chunk's large products."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from cells.backends.native.host import LANES
from cells.backends.native.language import (
    Value,
    as_value,
    at_least,
    at_most,
    optimised,
    span,
    when,
    where,
)
from cells.backends.native.narrow_products import multiply_outer_pairs, pack_transposed_pairs
from cells.backends.native.products import (
    as_panels,
    general,
    multiply_exactly,
    pack_transpose,
    sum_rows,
)
from cells.backends.native.schedule import Schedule, fill
from cells.backends.native.steps import NARROW, WIDE
from cells.backends.native.team import Solo, Team
from cells.backends.native.vectorise import Operation
from cells.backends.native.views import Buffer, View
from cells.backends.native.waves import Row, row_of, run_wave
from cells.backends.native.workspace import Variant, Workspace, clear_dead, gather, scatter
from cells.backends.products import PROJECTION
from cells.backends.replay import StepGradients


class Backward(NamedTuple):
    """`d_x` and `d_weights` are empty if they are not wanted, and are then skipped."""

    space: Workspace
    first_h: Buffer  # [B, P]
    outputs: Buffer  # [N, P]
    totals: Buffer  # This and the next are `Saved`'s.
    memories: list[Buffer]
    d_outputs: Buffer  # [N, P]
    d_state: Buffer  # [B, 1 + memories, W], updated in place.
    d_x: Buffer  # [N, D]
    # Of each matrix and of the "vectors", for each group: [groups, rows, gates, columns].
    d_weights: dict[str, Buffer]

    def kernel(self, variant: Variant, team: Team) -> None:
        space, (across, within) = self.space, variant.divide(team)
        for _ in team.each(1):
            fill(space.schedule, self.d_state.shape[0])
        for name in space.matrices:
            if name != "input":
                self._pack(variant, team, name)
        with when(self.d_x.shape[0] > 0):
            self._pack(variant, team, "input")
            clear_dead(team, self.d_x, space.schedule.live)
        self._run(variant, across, within)

    def _run(self, variant: Variant, across: Solo, within: Solo) -> None:
        space, (groups, chunk, _) = self.space, self.space.xs.shape
        wants_x, wants_weights = self.d_x.shape[0] > 0, self.d_weights["input"].shape[0] > 0
        for group in across.each(groups):
            start, stop = space.schedule.of_group(group)
            # A group with no live step still runs one chunk, which makes its gradients zero.
            for done in span(0, at_least(stop - start, 1), chunk):
                entries = slice(at_least(stop - done - chunk, start), stop - done)
                schedule, count = space.schedule.part(entries), entries.stop - entries.start
                slots = space.slots(variant.plan, group, count)
                with optimised():
                    for wave in schedule.waves(backwards=True):
                        places = partial(self._places, variant, schedule.part(wave))
                        run_wave(within, slots.part(wave), places, partial(self._product, variant))

                xs, d = space.xs[group, :count, : space.x.shape[1]], variant.plan.map_kept(slots.of)
                with when(wants_weights):
                    gather(within, xs, space.x, schedule)
                    self._weight_gradients(variant, within, group, xs, d, done > 0)
                with when(wants_x):
                    self._input_gradients(variant, within, xs, d, schedule)

    def _pack(self, variant: Variant, team: Team, name: str) -> None:
        matrix, packed = self.space.matrices[name], as_panels(self.space.packed[name])
        rows = as_value(matrix.shape[0])
        copy_transposed = pack_transposed_pairs if variant.numbers == "bfloat16" else pack_transpose
        for share in team.shares(self.space.size(NARROW) if name == "recurrent" else rows, LANES):
            for part, columns in self.space.blocks(variant, name, share, transposed=True):
                head = as_value(part.start) // rows * rows
                for gate in span(0, matrix.shape[1]):
                    source = matrix[part.start - head : part.stop - head, gate, columns]
                    copy_transposed(packed[gate, :, part], source)

    def _places(self, variant: Variant, wave: Schedule, n: Value) -> PyTree:
        t, row, place = wave.step(n), wave.row(n), wave.place(n)
        step_back = 0 - wave.order.item(1) * self.outputs.shape[1]

        def saved(array: View, *columns: slice) -> PyTree:
            return row_of(array, t, row, *columns, padded=False, next_step=0 - array.strides[0])

        def old_h() -> Row:
            """It is the row's previous output."""
            previous = wave.previous_step(n)
            output = self.outputs[wave.place_of(previous, row)]
            address = where(previous < 0, self.first_h[row].address, output.address)
            return Row(replace(output, address=address), padded=False, next_step=step_back)

        d_state = [row_of(self.d_state, row, part) for part in range(1 + len(self.memories))]
        d_output = row_of(self.d_outputs, place, padded=False, next_step=step_back)
        starts = [j * self.space.size(WIDE) for j in range(len(variant.cell.gates))]
        totals = [saved(self.totals, slice(start, None)) for start in starts]
        state, shared = [old_h, *map(saved, self.memories)], self.space.shared(variant, row, place)
        return (d_state, d_output, state, totals, shared), d_state

    def _product(
        self,
        variant: Variant,
        operation: Operation,
        target: View,
        sources: list[View],
        columns: slice,
    ) -> None:
        _, name, gates = operation.parameters
        self._sum_gates(variant, name, target, dict(zip(gates, sources, strict=True)), columns)

    def _sum_gates(
        self, variant: Variant, name: str, total: View, d_results: dict[int, View], columns: slice
    ) -> None:
        """Some columns of the sum, over a matrix's gates, of `d_result @ matrix.T`."""
        for part, read in self.space.blocks(variant, name, columns, transposed=True):
            for n, (gate, d) in enumerate(d_results.items()):
                self.space.times_transpose(variant, name, gate, total, d[:, read], part, add=n > 0)

    def _weight_gradients(
        self, variant: Variant, threads: Solo, group: Value, xs: View, d: PyTree, add: Value
    ) -> None:
        cell, d_vectors = variant.cell, self.d_weights["vectors"][group]
        pairs = {
            "input": [(xs, d.totals[j]) for j in cell.inputs],
            "recurrent": [(d.rows[gates], d.totals[j]) for gates in cell.products for j in gates],
            "projection": [(d.rows.get(PROJECTION), d.projected)],
        }
        terms = jax.tree.leaves((d.totals, d.vectors), lambda x: isinstance(x, View))
        for share in threads.shares(self.space.vectors.shape[1], LANES):
            for n, term in enumerate(terms):
                sum_rows(d_vectors[:, n, share], term[:, share], add=add)
            for name in self.space.matrices:
                d_weight = self.d_weights[name][group]
                columns = slice(share.start, at_most(as_value(share.stop), d_weight.shape[2]))
                for part, read in self.space.blocks(variant, name, columns):
                    for n, (rows, d_result) in enumerate(pairs[name]):
                        c, a, b = d_weight[:, n, part], rows[:, read], d_result[:, part]
                        if variant.numbers == "bfloat16":
                            multiply_outer_pairs(*map(general, (c, a, b)), add)
                        else:
                            multiply_exactly(c, a.T, b, add=add)

    def _input_gradients(
        self, variant: Variant, threads: Solo, d_xs: View, d: StepGradients, schedule: Schedule
    ) -> None:
        d_results: PyTree = dict(enumerate(d.totals[j] for j in variant.cell.inputs))
        for columns in threads.shares(d_xs.shape[1], LANES):
            self._sum_gates(variant, "input", d_xs, d_results, columns)
            scatter(self.d_x[:, columns], d_xs[:, columns], schedule)
