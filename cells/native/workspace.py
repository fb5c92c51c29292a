"""The arrays that both kernels use, and moving rows between the caller's layout and theirs.

N is the number of steps in the whole batch, and W is H padded to whole vectors. Fields hold JAX
arrays outside a kernel, and views inside it. No padded unit is ever read into a real one.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from cells.cell import Cell, Memory
from cells.native.language import Int, Value, each, when
from cells.native.schedule import Schedule
from cells.native.team import Solo, Team
from cells.native.vectorise import Program
from cells.native.views import View, clear, copy, splat


class Variant(NamedTuple):
    """What a kernel's code depends on. It reads all sizes when it runs."""

    cell: Cell
    step: Program
    by_columns: bool
    save: bool = True

    def divide(self, team: Team) -> tuple[Solo, Solo]:
        """Who shares the batch's groups, and who shares the work within a group."""
        return (Solo(), team) if self.by_columns else (team, Solo())


class Workspace(NamedTuple):
    x: Any  # [N, D]
    live: Any  # [N]
    keep: Any  # [N]
    h_scale: Any  # [B, W]
    w: Any  # [D, input gates, H]
    u: Any  # [H, recurrent gates, H]
    packed_w: Any
    packed_u: Any
    xs: Any  # [groups, chunk, D or more]: a chunk's inputs, in the schedule's order.

    def keeps(self, schedule: Schedule, n: Value) -> Value:
        return splat(self.keep.item(schedule.place(n)) != 0)


class Records(NamedTuple):
    """What is kept of each entry of a schedule, or the gradients of the same."""

    gates: View  # [entries, gates, W]
    memories: View  # [entries, memories, W], as `update` saw them.
    hs: View  # [entries, W], as the recurrent product saw them.

    @classmethod
    def within(cls, rows: View, cell: Cell, padded: Int) -> "Records":
        gates, last = len(cell.gates), cls.row_count(cell) - 1
        shape, strides = (rows.shape[0], last + 1, padded), (rows.strides[0], padded, 1)
        parts = replace(rows, shape=shape, strides=strides)
        return cls(parts[:, :gates], parts[:, gates:last], parts[:, last])

    def part(self, entries: slice) -> "Records":
        return Records(*(view[entries] for view in self))

    @staticmethod
    def row_count(cell: Cell) -> int:
        return len(cell.gates) + len(jax.tree.leaves(cell.initial)) + 1


def load_memory(cell: Cell, parts: View, unit: Value) -> Memory:
    tree: Any = jax.tree.structure(cell.initial)
    return jax.tree.unflatten(tree, [parts.vector(m, unit) for m in range(tree.num_leaves)])


def store(parts: View, unit: Value, vectors: Any) -> None:
    for part, vector in enumerate(jax.tree.leaves(vectors)):
        parts[part, unit] = vector


def gather(crew: Solo, target: View, source: View, schedule: Schedule) -> None:
    for entries in crew.shares(schedule.entries.shape[0]):
        for n in each(entries):
            copy(target[n], source[schedule.place(n)])


def clear_dead(team: Team, rows: View, live: View) -> None:
    for places in team.shares(rows.shape[0]):
        for place in each(places):
            with when(live.item(place) == 0):
                clear(rows[place])
