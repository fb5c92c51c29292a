"""The arrays that both kernels use, and moving rows between the caller's layout and theirs.

N is the number of steps in the whole batch, and W is H padded to whole vectors. No padded unit is
ever read into a real one.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
from jaxtyping import PyTree

from cells.backends.native.language import Int, Value, when
from cells.backends.native.schedule import Schedule
from cells.backends.native.steps import Steps
from cells.backends.native.team import Solo, Team
from cells.backends.native.views import Buffer, View, clear, copy, splat
from cells.cell import Cell, Memory


class Variant(NamedTuple):
    """What a kernel's code depends on. It reads all sizes when it runs."""

    cell: Cell
    steps: Steps
    by_columns: bool

    @property
    def identity(self) -> tuple[object, ...]:
        """Its repr is equal, in any process, only for variants whose code is."""
        return self.cell.inputs, self.cell.recurrent, self.steps, self.by_columns

    def divide(self, team: Team) -> tuple[Solo, Solo]:
        """The threads that share the batch's groups, and those that share the work in a group."""
        return (Solo(), team) if self.by_columns else (team, Solo())


class Workspace(NamedTuple):
    schedule: Schedule
    x: Buffer  # [N, D]
    carries_state: Buffer  # [N]
    h_scale: Buffer  # [B, W]
    w: Buffer  # [D, input gates, H]
    u: Buffer  # [H, recurrent gates, H]
    packed_w: Buffer
    packed_u: Buffer
    xs: Buffer  # [groups, chunk, D or more]: a chunk's inputs, in the schedule's order.
    rows: Buffer  # [groups, chunk, size]: room for a chunk's `Rows`.

    def carries(self, schedule: Schedule, n: Value) -> Value:
        """In every lane, whether entry `n` inherits a state."""
        return splat(self.carries_state.is_true(schedule.place(n)))


class Rows(NamedTuple):
    """What the products read and write for each entry of a chunk, or the gradients of the same."""

    totals: View  # [entries, gates, W]
    hs: View  # [entries, W], as the recurrent product sees them.

    @classmethod
    def within(cls, room: View, cell: Cell, padded: Int) -> Self:
        gates = len(cell.gates)
        shape, strides = (room.shape[0], gates + 1, padded), (room.strides[0], padded, 1)
        parts = replace(room, shape=shape, strides=strides)
        return cls(parts[:, :gates], parts[:, gates])

    def part(self, entries: slice) -> "Rows":
        return Rows(self.totals[entries], self.hs[entries])


def load_memory(cell: Cell, parts: View, unit: Value) -> Memory:
    tree: PyTree = jax.tree.structure(cell.initial)
    return jax.tree.unflatten(tree, [parts.vector(m, unit) for m in range(tree.num_leaves)])


def store(parts: View, unit: Value, vectors: PyTree) -> None:
    for part, vector in enumerate(jax.tree.leaves(vectors)):
        parts[part, unit] = vector


def gather(threads: Solo, target: View, source: View, schedule: Schedule) -> None:
    """Copy each entry's row of `source`, which is in the caller's order."""
    for n in threads.each(schedule.entries.shape[0]):
        copy(target[n], source[schedule.place(n)])


def clear_dead(team: Team, rows: View, live: View) -> None:
    for place in team.each(rows.shape[0]):
        with when(~live.is_true(place)):
            clear(rows[place])
