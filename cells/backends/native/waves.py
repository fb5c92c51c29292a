"""Running a step's `Plan` on a wave: one step of each of some rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree
from llvmlite import ir

from cells.backends.native.host import LANES
from cells.backends.native.language import (
    Int,
    Value,
    Variable,
    as_value,
    constant,
    span,
    when,
    where,
)
from cells.backends.native.plan import Loop, Phase, Plan
from cells.backends.native.team import Solo
from cells.backends.native.vectorise import RULES, Operation
from cells.backends.native.views import (
    FLOATS_A_LINE,
    VECTOR,
    View,
    first_lanes,
    lane_numbers,
    splat,
    splat_integer,
    store_first_lanes,
    sum_lanes,
    to_float,
)


@dataclass(frozen=True)
class Row:
    """Where one entry's argument or result lies.

    Attributes:
        padded: It has room for whole vectors.
        next_step: How far away the next step's row is, if that is worth prefetching.
        wanted: If this is given and false, the row does not exist, and nothing is stored.
    """

    view: View
    padded: bool = True
    next_step: Int | None = None
    wanted: Value | None = None

    def prefetch(self, unit: Value) -> None:
        if self.next_step is not None:
            ahead = self.view[unit + self.next_step :]
            for line in range(0, LANES, FLOATS_A_LINE):
                ahead.prefetch(line)


# A function, so that only what a phase uses is emitted. A vector is the same for all units.
Place = Callable[[], Row | Value]
Places = Callable[[Value], tuple[PyTree, PyTree]]  # Of an entry's arguments, and of its results.
# Makes some columns of a product, given the operation, its target and its sources.
MakeProduct = Callable[[Operation, View, list[View], slice], None]


def row_of(array: View, *indices: Int | slice, **options: Any) -> Place:
    return lambda: Row(array[indices], **options)


class Slots(NamedTuple):
    """A plan's scratch for some entries."""

    plan: Plan
    sizes: Mapping[int, Int]  # What each of the program's widths stands for.
    padded: Int  # The distance between slots.
    kept: View  # [entries, slots * padded]
    temporary: View

    def part(self, entries: slice) -> "Slots":
        return self._replace(kept=self.kept[entries])

    def of(self, value: int, width: int | None = None) -> View:
        """`[entries, units]`. With a `width`, only that many units, and else the padding too."""
        plan, size = self.plan, self.padded if width is None else self.sizes[width]
        home = plan.home(value)
        room, slots = (
            (self.kept, plan.kept) if home in plan.kept else (self.temporary, plan.temporary)
        )
        return replace(room[:, slots[home] * self.padded :], shape=(self.kept.shape[0], size))


def run_wave(
    threads: Solo,
    slots: Slots,
    places: Places,
    make_product: MakeProduct,
    last_first: Value | None = None,
) -> None:
    """Where `last_first` is true, each phase makes its products in the opposite order."""
    operations, count = slots.plan.program.operations, slots.kept.shape[0]
    types: dict[int, ir.Type] = {}

    def multiply(products: Sequence[int], columns: slice) -> None:
        if last_first is None or len(products) < 2:
            in_order(products, columns)
            return
        with when(last_first):
            in_order(products[::-1], columns)
        with when(~last_first):
            in_order(products, columns)

    def in_order(products: Sequence[int], columns: slice) -> None:
        for n in products:
            sources = [slots.of(x, operations[n].parameters[0]) for x in operations[n].operands]
            make_product(operations[n], slots.of(n), sources, columns)

    def run_loops(phase: Phase, n: Value, columns: slice | None) -> None:
        arguments, results = map(jax.tree.leaves, places(n))
        entry = _Entry(slots, types, n, arguments, results)
        for loop in phase.loops:
            entry.run(loop, columns or slice(0, slots.sizes[loop.width]))

    for phase in slots.plan.phases:
        widths = sorted({operations[n].width for n in phase.products})
        every_width = {*widths, *(loop.width for loop in phase.loops)}
        if len(every_width) == 1 and not any(loop.means for loop in phase.loops):
            for columns in threads.shares(slots.sizes[every_width.pop()], LANES):
                multiply(phase.products, columns)
                for n in span(0, count):
                    run_loops(phase, n, columns)
            continue
        # Here a row's units need each other, so the threads share the loops by rows.
        for width in widths:
            for columns in threads.shares(slots.sizes[width], LANES):
                multiply([n for n in phase.products if operations[n].width == width], columns)
        for n in threads.each(count):
            run_loops(phase, n, None)


@dataclass
class _Entry:
    """One entry's loops in one phase."""

    slots: Slots
    types: dict[int, ir.Type]  # Of the values in slots, which may be flags or integers too.
    n: Value
    arguments: list[Callable]
    results: list[Callable]
    uniform: dict[int, Value] = field(default_factory=dict)

    def run(self, loop: Loop, units: slice) -> None:
        plan, size = self.slots.plan, self.slots.sizes[loop.width]
        operations, targets = plan.program.operations, [self.results[i]() for i in loop.results]
        needed = plan.needed_by(loop)
        rows = {n: self._row(n, loop) for n in needed if n in loop.loads or n < len(self.arguments)}
        stores = {n: self.slots.of(n)[self.n] for n in (*loop.stores, *loop.means)}
        for n in needed:
            if n in plan.uniform and n not in self.uniform:
                self.uniform[n] = self._evaluate(n, rows, self.uniform, constant(0), None)

        sums = {n: Variable(constant(0, VECTOR)) for n in loop.means}
        for unit in span(units.start, units.stop, LANES):
            values, left = dict(self.uniform), size - unit
            for n in needed:
                if n not in values:
                    values[n] = self._evaluate(n, rows, values, unit, left)
            for n, total in sums.items():
                total.value += where(first_lanes(left), values[operations[n].operands[0]], 0)
            for n in loop.stores:
                stores[n].store(unit, values[n])
                self.types[n] = values[n].type
            _store(targets, [values[plan.results[i]] for i in loop.results], unit, left)
        for n, total in sums.items():
            self.uniform[n] = sum_lanes(total.value) / splat(to_float(as_value(size)))
            stores[n].store(0, self.uniform[n])

    def _row(self, n: int, loop: Loop) -> Row | Value:
        return Row(self.slots.of(n)[self.n]) if n in loop.loads else self.arguments[n]()

    def _evaluate(
        self,
        n: int,
        rows: Mapping[int, Row | Value],
        values: Mapping[int, Value],
        unit: Value,
        left: Value | None,
    ) -> Value:
        name, operands, parameters, _ = self.slots.plan.program.operations[n]
        if isinstance(row := rows.get(n), Value):
            return row
        if row is None:
            if name == "iota":
                return lane_numbers() + splat_integer(unit)
            return RULES[name](*(values[x] for x in operands), *parameters)
        row.prefetch(unit)
        if row.padded:
            return row.view.vector(unit, of=self.types.get(n, VECTOR))
        return row.view.vector(unit, only=left)


def _store(rows: Sequence[Row], vectors: Sequence[Value], unit: Value, count: Value) -> None:
    """Rows with the same condition share one branch."""
    groups: dict[int, list[tuple[Row, Value]]] = {}
    for row, vector in zip(rows, vectors, strict=True):
        if row.padded:
            row.view.store(unit, vector)
        else:
            groups.setdefault(id(row.wanted), []).append((row, vector))
    for group in groups.values():
        with nullcontext() if (wanted := group[0][0].wanted) is None else when(wanted):
            for row, _ in group:
                row.prefetch(unit)
            store_first_lanes(count, [(row.view[unit:], vector) for row, vector in group])
