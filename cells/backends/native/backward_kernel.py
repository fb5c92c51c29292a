"""The backward kernel. It undoes a chunk's steps, and then makes that chunk's large products."""

from dataclasses import replace
from typing import NamedTuple

from cells.backends.native.host import LANES
from cells.backends.native.language import (
    FLOAT,
    Value,
    allocate,
    at_least,
    constant,
    span,
    when,
    where,
)
from cells.backends.native.products import as_panels, multiply, pack_transpose
from cells.backends.native.schedule import Schedule, fill
from cells.backends.native.team import Solo, Team
from cells.backends.native.views import Buffer, View, copy, first_lanes
from cells.backends.native.workspace import (
    Rows,
    Variant,
    Workspace,
    clear_dead,
    gather,
    load_memory,
    store,
)
from cells.cell import Cell


class Backward(NamedTuple):
    """`d_x` and `d_weights` are empty if they are not wanted, and are then skipped."""

    space: Workspace
    first_h: Buffer  # [B, H]
    outputs: Buffer  # [N, H]
    totals: Buffer  # This and the next are `Saved`'s.
    memories: list[Buffer]
    d_outputs: Buffer  # [N, H]
    d_state: Buffer  # [B, 1 + memories, W], updated in place.
    d_x: Buffer  # [N, D]
    d_weights: list[Buffer]  # Of w, u and the bias, for each group: [groups, rows, gates, W].

    def kernel(self, variant: Variant, team: Team) -> None:
        space, cell, (batch, _, padded) = self.space, variant.cell, self.d_state.shape
        (groups, chunk, _), (across, within) = space.xs.shape, variant.divide(team)
        wants_x, wants_weights = self.d_x.shape[0] > 0, self.d_weights[0].shape[0] > 0
        for _ in team.each(1):
            fill(space.schedule, batch)
        _pack_transposes(team, space.packed_u, space.u)
        with when(wants_x):
            _pack_transposes(team, space.packed_w, space.w)
            clear_dead(team, self.d_x, space.schedule.live)

        for group in across.each(groups):
            start, stop = space.schedule.of_group(group)
            # A group with no live step still runs one chunk, which makes its gradients zero.
            for done in span(0, at_least(stop - start, 1), chunk):
                entries = slice(at_least(stop - done - chunk, start), stop - done)
                schedule, count = space.schedule.part(entries), entries.stop - entries.start
                d = Rows.within(space.rows[group, :count], cell, padded)
                gather(within, d.hs, self.d_outputs, schedule)
                for wave in schedule.waves(backwards=True):
                    for units in within.shares(padded, LANES):
                        self._through_gates(variant, d.part(wave), schedule.part(wave), units)
                    for units in within.shares(padded, LANES):
                        self._through_product(cell, d.part(wave), schedule.part(wave), units)

                # The gradients of `h` have been used, so their room now holds `h` itself.
                xs, hs = space.xs[group, :count, : space.x.shape[1]], d.hs
                with when(wants_weights):
                    gather(within, xs, space.x, schedule)
                    self._gather_hs(within, hs, schedule)
                    self._weight_gradients(cell, within, group, xs, hs, d.totals, done > 0)
                with when(wants_x):
                    self._input_gradients(cell, within, xs, d.totals, schedule)

    def _through_gates(self, variant: Variant, d: Rows, wave: Schedule, units: slice) -> None:
        cell, width = variant.cell, self.outputs.shape[1]
        for n in span(0, d.hs.shape[0]):
            t, row, carries = wave.step(n), wave.row(n), self.space.carries(wave, n)
            d_state = self.d_state[row]
            for unit in span(units.start, units.stop, LANES):
                real, starts = (
                    first_lanes(width - unit),
                    [j * width for j in range(len(cell.gates))],
                )
                totals = [self.totals.vector(t, row, at + unit, only=real) for at in starts]
                memory = [array.vector(t, row, unit, only=real) for array in self.memories]
                d_h = d_state.vector(0, unit) + d.hs.vector(n, unit)
                d_new = d_h, load_memory(cell, d_state[1:], unit)
                d_memory, d_totals = variant.steps.backward(memory, totals, carries, d_new)
                store(d_state[1:], unit, d_memory)
                store(d.totals[n], unit, d_totals)

    def _through_product(self, cell: Cell, d: Rows, wave: Schedule, units: slice) -> None:
        self._sum_gates(d.hs, d.totals, cell.recurrent, self.space.packed_u, units)
        for n in span(0, d.hs.shape[0]):
            row, carries = wave.row(n), self.space.carries(wave, n)
            for unit in span(units.start, units.stop, LANES):
                d_h = d.hs.vector(n, unit) * self.space.h_scale.vector(row, unit)
                self.d_state[row, 0, unit] = where(carries, d_h, 0)

    def _gather_hs(self, threads: Solo, hs: View, schedule: Schedule) -> None:
        """The `h` that each entry's recurrent product saw, which is the row's previous output."""
        width = self.outputs.shape[1]
        for n in threads.each(hs.shape[0]):
            t, row, carries = (
                schedule.previous_step(n),
                schedule.row(n),
                self.space.carries(schedule, n),
            )
            output = self.outputs[schedule.place_of(t, row)]
            source = replace(
                output, address=where(t < 0, self.first_h[row].address, output.address)
            )
            for unit in span(0, width, LANES):
                h = where(carries, source.vector(unit, only=first_lanes(width - unit)), 0)
                hs[n, unit] = h * self.space.h_scale.vector(row, unit)

    def _weight_gradients(
        self,
        cell: Cell,
        threads: Solo,
        group: Value,
        xs: View,
        hs: View,
        d_totals: View,
        add: Value,
    ) -> None:
        ones = View(Value(allocate(FLOAT)), (1, xs.shape[0]), (0, 0))
        ones[0, 0] = constant(1, FLOAT)
        factors = xs.T, hs[:, : self.space.u.shape[0]].T, ones
        numbers = cell.inputs, cell.recurrent, range(len(cell.gates))
        for units in threads.shares(d_totals.shape[2], LANES):
            for d_weight, factor, gates in zip(self.d_weights, factors, numbers, strict=True):
                for n, j in enumerate(gates):
                    multiply(d_weight[group, :, n, units], factor, d_totals[:, j, units], add=add)

    def _input_gradients(
        self, cell: Cell, threads: Solo, d_xs: View, d_totals: View, schedule: Schedule
    ) -> None:
        for columns in threads.shares(d_xs.shape[1], LANES):
            self._sum_gates(d_xs, d_totals, cell.inputs, self.space.packed_w, columns)
            for n in span(0, d_xs.shape[0]):
                copy(self.d_x[schedule.place(n), columns], d_xs[n, columns])

    def _sum_gates(
        self, total: View, d_totals: View, gates: tuple[int, ...], packed: View, columns: slice
    ) -> None:
        """Some columns of the sum, over `gates`, of `d_total @ matrix.T`."""
        transposes, width = as_panels(packed), self.space.u.shape[0]
        for n, j in enumerate(gates):
            multiply(
                total[:, columns], d_totals[:, j, :width], transposes[n, :, columns], add=n > 0
            )


def _pack_transposes(team: Team, memory: View, matrices: View) -> None:
    for rows in team.shares(matrices.shape[0], LANES):
        for gate in span(0, matrices.shape[1]):
            pack_transpose(as_panels(memory)[gate, :, rows], matrices[rows, gate])
