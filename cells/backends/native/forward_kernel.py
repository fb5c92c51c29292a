"""The forward kernel. It projects the inputs a chunk at a time, and runs that chunk's steps."""

from typing import NamedTuple

import jax

from cells.backends.native.host import LANES
from cells.backends.native.language import Value, pieces, span, when, where
from cells.backends.native.products import as_panels, multiply, pack
from cells.backends.native.schedule import Schedule, fill
from cells.backends.native.team import Solo, Team
from cells.backends.native.views import Buffer, clear, store_first_lanes
from cells.backends.native.workspace import (
    Rows,
    Variant,
    Workspace,
    clear_dead,
    gather,
    load_memory,
    store,
)


class Forward(NamedTuple):
    space: Workspace
    bias: Buffer  # [gates, W]
    state: Buffer  # [B, 1 + memories, W], updated in place.
    outputs: Buffer  # [N, H]
    # `Saved`'s arrays, which have no steps if nothing is to be saved.
    totals: Buffer
    memories: list[Buffer]

    def kernel(self, variant: Variant, team: Team) -> None:
        space, (batch, _, padded) = self.space, self.state.shape
        (groups, chunk, _), (across, within) = space.xs.shape, variant.divide(team)
        w, u = as_panels(space.packed_w), as_panels(space.packed_u)
        for _ in team.each(1):
            fill(space.schedule, batch)
        clear_dead(team, self.outputs, space.schedule.live)
        self._clear_dead_saved(team)
        for units in team.shares(space.u.shape[0], LANES):
            for target, source in (w, space.w), (u, space.u):
                for gate in span(0, target.shape[0]):
                    pack(target[gate, :, units], source[:, gate, units])

        for group in across.each(groups):
            for entries in pieces(*space.schedule.of_group(group), chunk):
                schedule, count = space.schedule.part(entries), entries.stop - entries.start
                rows = Rows.within(space.rows[group, :count], variant.cell, padded)
                xs = space.xs[group, :count, : space.x.shape[1]]
                gather(within, xs, space.x, schedule)
                for units in within.shares(padded, LANES):
                    for n, j in enumerate(variant.cell.inputs):
                        multiply(rows.totals[:, j, units], xs, w[n, :, units], add=False)
                for wave in schedule.waves():
                    self._gather_hs(within, rows.part(wave), schedule.part(wave))
                    for units in within.shares(padded, LANES):
                        self._step(variant, rows.part(wave), schedule.part(wave), units)

    def _clear_dead_saved(self, team: Team) -> None:
        """No one uses these, but `jax_debug_nans` would look at whatever the memory held."""
        for t in team.each(self.totals.shape[0]):
            for row in span(0, self.state.shape[0]):
                with when(~self.space.schedule.is_live(t, row)):
                    for array in self.totals, *self.memories:
                        clear(array[t, row])

    def _gather_hs(self, threads: Solo, rows: Rows, wave: Schedule) -> None:
        for n in threads.each(rows.hs.shape[0]):
            row, carries = wave.row(n), self.space.carries(wave, n)
            for unit in span(0, rows.hs.shape[1], LANES):
                h = where(carries, self.state.vector(row, 0, unit), 0)
                rows.hs[n, unit] = h * self.space.h_scale.vector(row, unit)

    def _step(self, variant: Variant, rows: Rows, wave: Schedule, units: slice) -> None:
        cell, width, u = variant.cell, self.outputs.shape[1], as_panels(self.space.packed_u)
        for matrix, j in enumerate(cell.recurrent):
            totals = rows.totals[:, j, units]
            multiply(totals, rows.hs[:, :width], u[matrix, :, units], add=j in cell.inputs)
        for n in span(0, rows.hs.shape[0]):
            t, row, carries = wave.step(n), wave.row(n), self.space.carries(wave, n)
            state, output = self.state[row], self.outputs[wave.place(n)]
            for unit in span(units.start, units.stop, LANES):
                sums = [self.bias.vector(j, unit) for j in range(len(cell.gates))]
                for j in sorted({*cell.inputs, *cell.recurrent}):
                    sums[j] += rows.totals.vector(n, j, unit)
                memory = load_memory(cell, state[1:], unit)
                with when(self.totals.shape[0] > 0):
                    self._save(t, row, unit, sums, jax.tree.leaves(memory))
                new_state = variant.steps.forward(memory, sums, carries)
                store(state, unit, new_state)
                store_first_lanes(width - unit, [(output[unit:], new_state[0])])

    def _save(
        self, t: Value, row: Value, unit: Value, totals: list[Value], memories: list[Value]
    ) -> None:
        width = self.outputs.shape[1]
        targets = [self.totals[t, row, j * width + unit :] for j in range(len(totals))]
        targets += [array[t, row, unit:] for array in self.memories]
        store_first_lanes(width - unit, list(zip(targets, totals + memories, strict=True)))
