"""The order in which a kernel visits the live steps. Dead steps get no entry, so cost little.

Each kernel makes its own schedule from the mask, so that it follows no index that came as data.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Self

from cells.backends.native.language import (
    Value,
    Variable,
    as_value,
    at_least,
    routine,
    span,
    when,
    where,
    while_,
)
from cells.backends.native.views import Buffer


class Schedule(NamedTuple):
    """The batch is cut into groups of rows, with about equally many live steps.

    A group's entries are in running order. Each holds a row of the batch and a step `t`. A step's
    place is its index in the caller's arrays, once their batch and time axes are flattened.
    """

    live: Buffer  # [steps * batch], by place.
    order: Buffer  # The place of row 0's first step, and the distances to the next step and row.
    entries: Buffer  # [steps * batch, 2]
    bounds: Buffer  # [groups + 1]

    def row(self, n: Value) -> Value:
        return self.entries.item(n, 0)

    def step(self, n: Value) -> Value:
        return self.entries.item(n, 1)

    def place(self, n: Value) -> Value:
        return self.place_of(self.step(n), self.row(n))

    def place_of(self, t: Value, row: Value) -> Value:
        origin, next_step, next_row = (self.order.item(n) for n in range(3))
        return origin + t * next_step + row * next_row

    def is_live(self, t: Value, row: Value) -> Value:
        return self.live.is_true(self.place_of(t, row))

    def previous_step(self, n: Value) -> Value:
        """The last live step of the same row before entry `n`, or -1."""
        t = Variable(self.step(n) - 1)
        with while_(lambda: (t.value >= 0) & ~self.is_live(at_least(t.value, 0), self.row(n))):
            t.value -= 1
        return t.value

    def of_group(self, group: Value) -> tuple[Value, Value]:
        return self.bounds.item(group), self.bounds.item(group + 1)

    def part(self, entries: slice) -> Self:
        return self._replace(entries=self.entries[entries])

    def waves(self, *, backwards: bool = False) -> Iterator[slice]:
        """Groups consecutive entries in which no row appears twice, so one product serves them all.

        Rows rise within a step, so a wave ends where the row does not rise.
        """
        count = self.entries.shape[0]

        def continues(visited: Value) -> Value:
            later = where(visited < count, count - visited if backwards else visited, 0)
            return self.row(later) > self.row(at_least(later - 1, 0))

        stop = Variable(0)
        with while_(lambda: stop.value < count):
            start = stop.value
            stop.value += 1
            with while_(lambda: continues(stop.value)):
                stop.value += 1
            yield (
                slice(count - stop.value, count - start) if backwards else slice(start, stop.value)
            )


@partial(routine, shared=True)
def fill(schedule: Schedule, batch: Value) -> None:
    """Write the entries and the groups' bounds."""
    live, _, entries, bounds = schedule
    steps, groups = as_value(live.shape[0]) // batch, bounds.shape[0] - 1
    total, counted, filled, row = (Variable(0) for _ in range(4))
    for place in span(0, live.shape[0]):
        total.value += where(live.is_true(place), 1, 0)
    bounds[0] = filled.value
    for group in span(0, groups):
        first_row = row.value
        with while_(lambda: counted.value * groups < total.value * (group + 1)):
            for t in span(0, steps):
                counted.value += where(schedule.is_live(t, row.value), 1, 0)
            row.value += 1
        for t in span(0, steps):
            for b in span(first_row, row.value):
                with when(schedule.is_live(t, b)):
                    entries[filled.value, 0], entries[filled.value, 1] = b, t
                    filled.value += 1
        bounds[group + 1] = filled.value
