"""The forward kernel. It projects the inputs a chunk at a time, and runs that chunk's steps."""

from typing import Any, NamedTuple

from cells.native.host import LANES
from cells.native.language import at_most, each, pieces, span, where
from cells.native.products import as_panels, multiply, pack
from cells.native.schedule import Schedule
from cells.native.team import Solo, Team
from cells.native.views import copy
from cells.native.workspace import (
    Records,
    Variant,
    Workspace,
    clear_dead,
    gather,
    load_memory,
    store,
)


class Forward(NamedTuple):
    space: Workspace
    order: Any  # See `Schedule.fill`.
    bias: Any  # [gates, W]
    state: Any  # [B, 1 + memories, W], updated in place.
    outputs: Any  # [N, H]
    schedule: Schedule
    records: Any  # For every entry if they are saved, and else for one chunk of each group.

    def kernel(self, variant: Variant, team: Team) -> None:
        space, (batch, _, padded) = self.space, self.state.shape
        (groups, chunk, _), (across, crew) = space.xs.shape, variant.divide(team)
        w, u = as_panels(space.packed_w), as_panels(space.packed_u)
        for _ in team.each(1):
            self.schedule.fill(space.live, self.order, batch)
        clear_dead(team, self.outputs, space.live)
        for units in team.shares(space.u.shape[0], LANES):
            for target, source in (w, space.w), (u, space.u):
                for gate in span(0, target.shape[0]):
                    pack(target[gate, :, units], source[:, gate, units])

        for group in across.each(groups):
            for entries in pieces(*self.schedule.of_group(group), chunk):
                schedule, first = self.schedule.part(entries), entries.start
                rows = self.records[first if variant.save else group * chunk :]
                records = Records.within(rows, variant.cell, padded)
                xs = space.xs[group, : entries.stop - first, : space.x.shape[1]]
                gather(crew, xs, space.x, schedule)
                for units in crew.shares(padded, LANES):
                    for n, j in enumerate(variant.cell.inputs):
                        multiply(records.gates[:, j, units], xs, w[n, :, units], add=False)
                for wave in schedule.waves():
                    part = records.part(wave)
                    self._gather_hs(crew, part, schedule.part(wave))
                    for units in crew.shares(padded, LANES):
                        self._step(variant, part, schedule.part(wave), units)

    def _gather_hs(self, crew: Solo, records: Records, wave: Schedule) -> None:
        for entries in crew.shares(records.hs.shape[0]):
            for n in each(entries):
                row, keep = wave.row(n), self.space.keeps(wave, n)
                for unit in span(0, records.hs.shape[1], LANES):
                    h = where(keep, self.state.vector(row, 0, unit), 0)
                    records.hs[n, unit] = h * self.space.h_scale.vector(row, unit)

    def _step(self, variant: Variant, records: Records, wave: Schedule, units: slice) -> None:
        cell, width, u = variant.cell, self.outputs.shape[1], as_panels(self.space.packed_u)
        for matrix, j in enumerate(cell.recurrent):
            totals = records.gates[:, j, units]
            multiply(totals, records.hs[:, :width], u[matrix, :, units], add=j in cell.inputs)
        for n in span(0, records.hs.shape[0]):
            state, keep = self.state[wave.row(n)], self.space.keeps(wave, n)
            for unit in span(units.start, units.stop, LANES):
                sums = [self.bias.vector(j, unit) for j in range(len(cell.gates))]
                for j in sorted({*cell.inputs, *cell.recurrent}):
                    sums[j] += records.gates.vector(n, j, unit)
                memory = load_memory(cell, state[1:], unit)
                new_state, (gates, memory) = variant.step(memory, sums, keep)
                store(state, unit, new_state)
                if variant.save:
                    store(records.gates[n], unit, gates)
                    store(records.memories[n], unit, memory)
            real = slice(units.start, at_most(units.stop, width))
            copy(self.outputs[wave.place(n), real], state[0, real])
