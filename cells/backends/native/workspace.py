"""The arrays that both kernels use, and moving rows between the caller's layout and theirs.

N is the number of steps in the whole batch, and W is the larger of H and P, padded to whole
vectors. No padded unit is ever read into a real one.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax

from cells.backends.native.host import LANES
from cells.backends.native.language import (
    FLOAT,
    Int,
    Value,
    Variable,
    as_value,
    at_least,
    at_most,
    routine,
    span,
    when,
    where,
    while_,
)
from cells.backends.native.narrow_products import multiply_bytes, multiply_packed_pairs
from cells.backends.native.plan import Plan
from cells.backends.native.products import as_flag, as_panels, general, multiply
from cells.backends.native.schedule import Schedule
from cells.backends.native.steps import NARROW, WIDE, Steps
from cells.backends.native.team import Solo, Team
from cells.backends.native.views import Buffer, View, clear, copy, splat, splat_integer
from cells.backends.native.waves import Place, Slots, row_of
from cells.cell import Cell


class Variant(NamedTuple):
    """What a kernel's code depends on. It reads all sizes when it runs."""

    cell: Cell
    steps: Steps
    plan: Plan
    vectors: int
    by_columns: bool
    has_heads: bool
    numbers: str  # What the products' operands are rounded to: "float32", "bfloat16" or "int8".

    @property
    def identity(self) -> tuple[object, ...]:
        """Its repr is equal, in any process, only for variants whose code is."""
        return self.cell.inputs, self.cell.recurrent, self.steps, *self[-3:]

    def divide(self, team: Team) -> tuple[Solo, Solo]:
        """The threads that share the batch's groups, and those that share the work in a group."""
        return (Solo(), team) if self.by_columns else (team, Solo())


class Workspace(NamedTuple):
    schedule: Schedule
    x: Buffer  # [N, D]
    carries_state: Buffer  # [N]
    zoneout_seeds: Buffer | None  # [N]
    h_scale: Buffer  # [B, W]
    vectors: Buffer  # [count, W]: each gate's early bias, and then the `Vectors`.
    matrices: dict[str, Buffer]  # [rows, gates, columns], by their names in `RecurrentWeights`.
    scales: dict[str, Buffer]  # [gates, W], of matrices [rows / 4, gates, columns, 4] of int8.
    packed: dict[str, Buffer]  # [gates, columns, depth]: room for all of a matrix, or for its end.
    xs: Buffer  # [groups, chunk, D or more]: a chunk's inputs, in the schedule's order.
    kept: Buffer  # [groups, chunk, size]: room for the `Slots` that last for a chunk,
    temporary: Buffer  # and [groups, rows, size] for the others.

    def size(self, width: int) -> Int:
        """H or P."""
        projects = width == NARROW and "projection" in self.matrices
        return self.matrices["projection" if projects else "input"].shape[2]

    def slots(self, plan: Plan, group: Value, count: Value) -> Slots:
        sizes = {width: self.size(width) for width in (WIDE, NARROW)}
        kept, temporary = self.kept[group, :count], self.temporary[group]
        return Slots(plan, sizes, self.vectors.shape[1], kept, temporary)

    def shared(self, variant: Variant, row: Value, place: Value) -> list[Place]:
        """The places of a program's `Shared` arguments, for one entry."""
        places = [row_of(self.vectors, n) for n in range(variant.vectors)]
        places += [lambda: splat(self.carries_state.is_true(place)), row_of(self.h_scale, row)]
        if (seeds := self.zoneout_seeds) is not None:
            places.append(lambda: splat_integer(seeds.item(place)))
        return places

    def words(self, name: str) -> View:
        """A matrix as `[rows, gates, columns]` of 32 bits each."""
        matrix = self.matrices[name]
        return View.dense(matrix.address, matrix.shape[:3], FLOAT)

    def first_packed(self, name: str) -> Value:
        """The forward kernel reads the columns before this one where they lie."""
        columns = as_value(self.matrices[name].shape[2])
        return (columns + (LANES - 1)) // LANES * LANES - self.packed[name].shape[1]

    def panels(self, name: str, gate: int, columns: slice) -> Iterator[tuple[slice, View]]:
        """Cut some columns of a matrix into those that lie in place and the packed ones."""
        split, start = self.first_packed(name), Variable(columns.start)
        with while_(lambda: start.value < columns.stop):
            in_place = start.value < split
            part = slice(start.value, where(in_place, at_most(split, columns.stop), columns.stop))
            packed = as_panels(self.packed[name])[gate, :, part.start - split : part.stop - split]
            given = replace(self.words(name)[:, gate, part], shape=packed.shape)
            yield part, jax.tree.map(partial(where, in_place), general(given), general(packed))
            start.value = part.stop

    def times(
        self, variant: Variant, name: str, gate: int, c: View, a: View, columns: slice, *, add: bool
    ) -> None:
        """Those columns of `c = a @ matrix`, or of `c += a @ matrix`."""
        for part, b in self.panels(name, gate, columns):
            if variant.numbers == "int8":
                operands = c[:, part], a, b, self.scales[name][gate, part]
                multiply_bytes(*map(general, operands), as_flag(add))
            else:
                _multiply_floats(variant, c[:, part], a, b, add)

    def times_transpose(
        self, variant: Variant, name: str, gate: int, c: View, a: View, columns: slice, *, add: bool
    ) -> None:
        """The same with `matrix.T`, all of which the backward kernel packs."""
        b = as_panels(self.packed[name])[gate, :, columns]
        _multiply_floats(variant, c[:, columns], a, b, add)

    def blocks(
        self, variant: Variant, matrix: str, columns: slice, *, transposed: bool = False
    ) -> Iterator[tuple[slice, slice]]:
        """Cut some columns of a product by head: each part, and the rows' columns that it reads."""
        if not variant.has_heads or matrix != "recurrent":
            yield columns, slice(None)
            return
        rows, _, width = self.matrices[matrix].shape
        share = width // (self.size(NARROW) // rows)
        size, depth = (rows, share) if transposed else (share, rows)
        start, stop = as_value(columns.start), as_value(columns.stop)
        for head in span(start // size, (stop + size - 1) // size):
            part = slice(at_least(head * size, start), at_most(head * size + size, stop))
            yield part, slice(head * depth, head * depth + depth)


def _multiply_floats(variant: Variant, c: View, a: View, b: View, add: bool) -> None:
    if variant.numbers == "bfloat16":
        multiply_packed_pairs(*map(general, (c, a, b)), as_flag(add))
    else:
        multiply(c, a, b, add=add)


def gather(threads: Solo, target: View, source: View, schedule: Schedule) -> None:
    """Copy each entry's row of `source`, which is in the caller's order."""
    for entries in threads.shares(schedule.entries.shape[0]):
        _copy_rows(general(target[entries]), general(source), schedule.part(entries), as_flag(True))


def scatter(target: View, source: View, schedule: Schedule) -> None:
    """The reverse of `gather`."""
    _copy_rows(general(source), general(target), schedule, as_flag(False))


@partial(routine, shared=True)
def _copy_rows(by_entry: View, by_place: View, schedule: Schedule, gathers: Value) -> None:
    for n in span(0, schedule.entries.shape[0]):
        rows = by_entry[n], by_place[schedule.place(n)]
        copy(*(jax.tree.map(partial(where, gathers), *pair) for pair in (rows, rows[::-1])))


def clear_dead(team: Team, rows: View, live: View) -> None:
    for places in team.shares(rows.shape[0]):
        _clear_dead(rows[places], live[places])


@partial(routine, shared=True)
def _clear_dead(rows: View, live: View) -> None:
    for place in span(0, rows.shape[0]):
        with when(~live.is_true(place)):
            clear(rows[place])
