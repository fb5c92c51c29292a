"""The backward kernel. It undoes a chunk's steps, and then makes that chunk's large products."""

from typing import Any, NamedTuple

from cells.cell import Cell
from cells.native.host import LANES
from cells.native.language import FLOAT, Value, allocate, at_least, constant, span, when, where
from cells.native.products import as_panels, multiply, pack_transpose
from cells.native.schedule import Schedule
from cells.native.team import Solo, Team
from cells.native.views import View, copy
from cells.native.workspace import (
    Records,
    Variant,
    Workspace,
    clear_dead,
    gather,
    load_memory,
    store,
)


class Backward(NamedTuple):
    """`d_x` and `d_weights` are empty if they are not wanted, and are then skipped."""

    space: Workspace
    schedule: Schedule
    records: Any
    d_outputs: Any  # [N, H]
    d_state: Any  # [B, 1 + memories, W], updated in place.
    d_x: Any  # [N, D]
    d_weights: Any  # Of w, u and the bias, for each group: [groups, rows, gates, W].
    d_records: Any  # [groups, chunk, size]

    def kernel(self, variant: Variant, team: Team) -> None:
        space, cell, padded = self.space, variant.cell, self.d_state.shape[2]
        (groups, chunk, _), (across, crew) = space.xs.shape, variant.divide(team)
        wants_x, wants_weights = self.d_x.shape[0] > 0, self.d_weights[0].shape[0] > 0
        _pack_transposes(team, space.packed_u, space.u)
        with when(wants_x):
            _pack_transposes(team, space.packed_w, space.w)
            clear_dead(team, self.d_x, space.live)

        for group in across.each(groups):
            start, stop = self.schedule.of_group(group)
            # A group with no live step still runs one chunk, which makes its gradients zero.
            for done in span(0, at_least(stop - start, 1), chunk):
                entries = slice(at_least(stop - done - chunk, start), stop - done)
                schedule, count = self.schedule.part(entries), entries.stop - entries.start
                records = Records.within(self.records[entries], cell, padded)
                d = Records.within(self.d_records[group, :count], cell, padded)
                gather(crew, d.hs, self.d_outputs, schedule)
                for wave in schedule.waves(backwards=True):
                    part, d_part = records.part(wave), d.part(wave)
                    for units in crew.shares(padded, LANES):
                        self._through_gates(variant, part, d_part, schedule.part(wave), units)
                    for units in crew.shares(padded, LANES):
                        self._through_product(cell, d_part, schedule.part(wave), units)

                xs = space.xs[group, :count, : space.x.shape[1]]
                with when(wants_weights):
                    gather(crew, xs, space.x, schedule)
                    self._weight_gradients(cell, crew, group, xs, records.hs, d.gates, done > 0)
                with when(wants_x):
                    self._input_gradients(cell, crew, xs, d.gates, schedule)

    def _through_gates(
        self, variant: Variant, records: Records, d: Records, wave: Schedule, units: slice
    ) -> None:
        cell = variant.cell
        for n in span(0, d.hs.shape[0]):
            d_state, keep = self.d_state[wave.row(n)], self.space.keeps(wave, n)
            for unit in span(units.start, units.stop, LANES):
                gates = [records.gates.vector(n, j, unit) for j in range(len(cell.gates))]
                memory = load_memory(cell, records.memories[n], unit)
                d_h = d_state.vector(0, unit) + d.hs.vector(n, unit)
                d_new = d_h, load_memory(cell, d_state[1:], unit)
                d_memory, d_totals = variant.step(memory, gates, keep, d_new)
                store(d_state[1:], unit, d_memory)
                store(d.gates[n], unit, d_totals)

    def _through_product(self, cell: Cell, d: Records, wave: Schedule, units: slice) -> None:
        self._sum_gates(d.hs, d.gates, cell.recurrent, self.space.packed_u, units)
        for n in span(0, d.hs.shape[0]):
            row, keep = wave.row(n), self.space.keeps(wave, n)
            for unit in span(units.start, units.stop, LANES):
                d_h = d.hs.vector(n, unit) * self.space.h_scale.vector(row, unit)
                self.d_state[row, 0, unit] = where(keep, d_h, 0)

    def _weight_gradients(
        self, cell: Cell, crew: Solo, group: Value, xs: View, hs: View, d_gates: View, add: Value
    ) -> None:
        ones = View(Value(allocate(FLOAT)), (1, xs.shape[0]), (0, 0))
        ones[0, 0] = constant(1, FLOAT)
        factors = xs.T, hs[:, : self.space.u.shape[0]].T, ones
        numbers = cell.inputs, cell.recurrent, range(len(cell.gates))
        for units in crew.shares(d_gates.shape[2], LANES):
            for d_weight, factor, gates in zip(self.d_weights, factors, numbers, strict=True):
                for n, j in enumerate(gates):
                    multiply(d_weight[group, :, n, units], factor, d_gates[:, j, units], add=add)

    def _input_gradients(
        self, cell: Cell, crew: Solo, d_xs: View, d_gates: View, schedule: Schedule
    ) -> None:
        for columns in crew.shares(d_xs.shape[1], LANES):
            self._sum_gates(d_xs, d_gates, cell.inputs, self.space.packed_w, columns)
            for n in span(0, d_xs.shape[0]):
                copy(self.d_x[schedule.place(n), columns], d_xs[n, columns])

    def _sum_gates(
        self, total: View, d_gates: View, gates: tuple[int, ...], packed: View, columns: slice
    ) -> None:
        """Some columns of the sum, over `gates`, of `d_gate @ matrix.T`."""
        transposes, width = as_panels(packed), self.space.u.shape[0]
        for n, j in enumerate(gates):
            multiply(total[:, columns], d_gates[:, j, :width], transposes[n, :, columns], add=n > 0)


def _pack_transposes(team: Team, memory: View, matrices: View) -> None:
    for rows in team.shares(matrices.shape[0], LANES):
        for gate in span(0, matrices.shape[1]):
            pack_transpose(as_panels(memory)[gate, :, rows], matrices[rows, gate])
