"""The forward kernel. It projects the inputs a chunk at a time, and runs that chunk's steps."""

from functools import partial
from typing import NamedTuple

from jaxtyping import PyTree

from cells.backends.native.host import LANES
from cells.backends.native.language import Value, optimised, pieces, span, when
from cells.backends.native.narrow_products import pack_pairs
from cells.backends.native.products import as_panels, pack
from cells.backends.native.schedule import Schedule, fill
from cells.backends.native.steps import WIDE
from cells.backends.native.team import Team
from cells.backends.native.vectorise import Operation
from cells.backends.native.views import Buffer, View, clear
from cells.backends.native.waves import row_of, run_wave
from cells.backends.native.workspace import Variant, Workspace, clear_dead, gather


class Forward(NamedTuple):
    space: Workspace
    state: Buffer  # [B, 1 + memories, W], updated in place.
    outputs: Buffer  # [N, P]
    # `Saved`'s arrays, which have no steps if nothing is to be saved.
    totals: Buffer
    memories: list[Buffer]

    def kernel(self, variant: Variant, team: Team) -> None:
        space, (across, within) = self.space, variant.divide(team)
        groups, chunk, _ = space.xs.shape
        for _ in team.each(1):
            fill(space.schedule, self.state.shape[0])
        clear_dead(team, self.outputs, space.schedule.live)
        self._clear_dead_saved(team)
        for name, packed in space.packed.items():
            matrix = space.words(name)[:, :, space.first_packed(name) :]
            copy = pack_pairs if variant.numbers == "bfloat16" else pack
            for columns in team.shares(matrix.shape[2], LANES):
                for gate in span(0, matrix.shape[1]):
                    copy(as_panels(packed)[gate, :, columns], matrix[:, gate, columns])

        for group in across.each(groups):
            for entries in pieces(*space.schedule.of_group(group), chunk):
                schedule, count = space.schedule.part(entries), entries.stop - entries.start
                slots = space.slots(variant.plan, group, count)
                xs = space.xs[group, :count, : space.x.shape[1]]
                gather(within, xs, space.x, schedule)
                for units in within.shares(space.size(WIDE), LANES):
                    for n, xw in enumerate(variant.plan.map_kept(slots.of)):
                        space.times(variant, "input", n, xw, xs, units, add=False)
                with optimised():
                    for wave in schedule.waves():
                        places = partial(self._places, variant, schedule.part(wave))
                        product = partial(_product, space, variant)
                        # The weights that one step reads last are still in the cache for the next.
                        is_odd = (schedule.step(wave.start) & 1) == 1
                        last_first = is_odd if variant.by_columns else None
                        run_wave(within, slots.part(wave), places, product, last_first)

    @optimised()
    def _clear_dead_saved(self, team: Team) -> None:
        """No one uses these, but `jax_debug_nans` would look at whatever the memory held."""
        for t in team.each(self.totals.shape[0]):
            for row in span(0, self.state.shape[0]):
                with when(~self.space.schedule.is_live(t, row)):
                    for array in self.totals, *self.memories:
                        clear(array[t, row])

    def _places(self, variant: Variant, wave: Schedule, n: Value) -> PyTree:
        t, row, place, saves = wave.step(n), wave.row(n), wave.place(n), self.totals.shape[0] > 0

        def saved(array: View, *columns: slice) -> PyTree:
            return row_of(
                array, t, row, *columns, padded=False, next_step=array.strides[0], wanted=saves
            )

        state = [row_of(self.state, row, part) for part in range(1 + len(self.memories))]
        starts = [j * self.space.size(WIDE) for j in range(len(variant.cell.gates))]
        totals = [saved(self.totals, slice(start, None)) for start in starts]
        results = (
            state,
            row_of(self.outputs, place, padded=False),
            totals,
            [*map(saved, self.memories)],
        )
        return (state, self.space.shared(variant, row, place)), results


def _product(
    space: Workspace,
    variant: Variant,
    operation: Operation,
    target: View,
    sources: list[View],
    columns: slice,
) -> None:
    (_, name, (gate,)), (rows, *added_to) = operation.parameters, sources
    for part, read in space.blocks(variant, name, columns):
        space.times(variant, name, gate, target, rows[:, read], part, add=bool(added_to))
