"""The order in which a kernel visits the live steps. Dead steps get no entry, so cost nothing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cells.native.language import Value, Variable, as_value, at_least, span, when, where, while_
from cells.native.views import View


class Schedule(NamedTuple):
    """The batch is cut into groups of rows, with about equally many live steps.

    A group's entries are in running order. Each holds a row of the batch, and the step's place in
    the caller's arrays once their batch and time axes are flattened.
    """

    entries: Any  # [steps * batch, 2]
    bounds: Any  # [groups + 1]

    def row(self, n: Value) -> Value:
        return self.entries.item(n, 0)

    def place(self, n: Value) -> Value:
        return self.entries.item(n, 1)

    def of_group(self, group: Value) -> tuple[Value, Value]:
        return self.bounds.item(group), self.bounds.item(group + 1)

    def part(self, entries: slice) -> "Schedule":
        return self._replace(entries=self.entries[entries])

    def fill(self, live: View, order: View, batch: Value) -> None:
        """`order` holds the place of row 0's first step, and the distances to the next two."""
        origin, next_step, next_row = (order.item(n) for n in range(3))
        steps, groups = as_value(live.shape[0]) // batch, self.bounds.shape[0] - 1
        total, counted, filled, row = (Variable(0) for _ in range(4))
        for place in span(0, live.shape[0]):
            total.value += live.item(place)
        self.bounds[0] = filled.value
        for group in span(0, groups):
            first_row = row.value
            with while_(lambda: counted.value * groups < total.value * (group + 1)):
                for t in span(0, steps):
                    counted.value += live.item(origin + t * next_step + row.value * next_row)
                row.value += 1
            for t in span(0, steps):
                for b in span(first_row, row.value):
                    place = origin + t * next_step + b * next_row
                    with when(live.item(place) != 0):
                        self.entries[filled.value, 0], self.entries[filled.value, 1] = b, place
                        filled.value += 1
            self.bounds[group + 1] = filled.value

    def waves(self, *, backwards: bool = False) -> Iterator[slice]:
        """Runs of entries whose rows rise. No row comes twice, so a run is computed at once."""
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
