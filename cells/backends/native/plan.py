"""Cutting a step's program into loops over the units, at its products and its means.

An operation's level counts the products and means that it waits for. Each level has a loop for each
width. A value that a later loop or a product needs is stored in a slot, which is a row of scratch.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jaxtyping import PyTree

from cells.backends.native.vectorise import PRODUCTS, Program


@dataclass
class Loop:
    """Operations go by their numbers in the program, and results by their positions."""

    width: int
    stores: list[int] = field(default_factory=list)  # Into their slots.
    results: list[int] = field(default_factory=list)
    means: list[int] = field(default_factory=list)
    loads: set[int] = field(default_factory=set)  # The operations that are read from slots.


@dataclass
class Phase:
    """Some products, and then the loops that each row runs before any other product."""

    products: list[int]
    loops: list[Loop] = field(default_factory=list)


class Plan:
    """For a program that returns `(results, kept)`. The first results replace the first arguments.

    Attributes:
        kept, temporary: The slot of each value that lasts for a chunk, and for only one step.
        uniform: The operations that are the same for all of a row's units.
    """

    def __init__(self, program: Program, replaced: int) -> None:
        self.program, self._operations = program, program.operations
        results, self._kept_values = jax.tree.unflatten(program.tree, program.results)
        self.results = jax.tree.leaves(results)
        self.kept = {n: i for i, n in enumerate(dict.fromkeys(jax.tree.leaves(self._kept_values)))}
        self.temporary: dict[int, int] = {}
        self.uniform: set[int] = set()
        self._levels: list[int] = []
        for n, (name, operands, _, width) in enumerate(self._operations):
            level = max((self._levels[x] for x in operands), default=0)
            self._levels.append(level + (name in (*PRODUCTS, "mean")))
            if width == 1 or (operands and name not in PRODUCTS and set(operands) <= self.uniform):
                self.uniform.add(n)
        self.phases = self._phases()
        self._connect(replaced)

    def home(self, n: int) -> int:
        """The value whose slot `n` lies in. A product is added to its second operand in place."""
        name, operands, *_ = self._operations[n]
        return operands[1] if name == "product" and len(operands) > 1 else n

    def needed_by(self, loop: Loop) -> list[int]:
        """The operations that it evaluates or loads, in order."""
        return self._ancestors(self._roots(loop), loop.loads)

    def map_kept(self, function: Callable[[int, int], object]) -> PyTree:
        """`function(value, width)` for each kept value."""
        values, tree = jax.tree.flatten(self._kept_values)
        widths = self.program.widths[len(self.results) :]
        return jax.tree.unflatten(tree, list(map(function, values, widths)))

    def _roots(self, loop: Loop) -> list[int]:
        results = [self.results[position] for position in loop.results]
        return [*loop.stores, *results, *(self._operations[n].operands[0] for n in loop.means)]

    def _phases(self) -> list[Phase]:
        loops: dict[tuple[int, int], Loop] = {}
        products = defaultdict(list)

        def loop(level: int, width: int) -> Loop:
            return loops.setdefault((level, width), Loop(width))

        for position, n in enumerate(self.program.results):
            width = self.program.widths[position]
            if position < len(self.results):
                loop(self._levels[n], width).results.append(position)
            elif not self._is_resident(n):
                loop(self._levels[n], width).stores.append(n)
        for n in self._ancestors(self.program.results, set()):
            name, operands, parameters, _ = self._operations[n]
            if name == "mean":
                loop(self._levels[n] - 1, parameters[0]).means.append(n)
            elif name in PRODUCTS:
                products[self._levels[n]].append(n)
                sources = [x for x in operands if not self._is_resident(x)]
                loop(self._levels[n] - 1, parameters[0]).stores += sources

        phases = [Phase([])]
        for level in range(max(self._levels) + 1):
            if level in products:
                phases.append(Phase(products[level]))
            phases[-1].loops += [loops[key] for key in sorted(loops) if key[0] == level]
        return phases

    def _connect(self, replaced: int) -> None:
        """Find each loop's operations, and have earlier loops store what it takes from them."""
        made_by: dict[int, Loop] = {}
        stored = set(filter(self._is_resident, range(len(self._operations))))
        for phase in self.phases:
            for n in phase.products:
                self._give_slot(self.home(n))
            for loop in phase.loops:
                wanted, loop.stores = loop.stores, []
                for n in wanted:
                    if n not in stored:
                        self._store(made_by.get(n, loop), n, stored)
                known = stored - set(loop.stores) | made_by.keys()
                needed = self._ancestors(self._roots(loop), known)
                loop.loads = known.intersection(needed)
                for n in loop.loads - stored:
                    self._store(made_by[n], n, stored)
                # An argument that this loop replaces can no longer be read where it was.
                lost = [position for position in loop.results if position < replaced]
                for n in *needed, *lost:
                    is_cheap = n in self.uniform or not self._operations[n].operands
                    if n in lost or not is_cheap:
                        made_by.setdefault(n, loop)
                for n in loop.means:
                    self._give_slot(n)
                    stored.add(n)

    def _store(self, loop: Loop, n: int, stored: set[int]) -> None:
        loop.stores.append(n)
        stored.add(n)
        self._give_slot(n)

    def _give_slot(self, n: int) -> None:
        if n not in self.kept:
            self.temporary.setdefault(n, len(self.temporary))

    def _is_resident(self, n: int) -> bool:
        """Whether a product, not a loop, puts it in its slot."""
        return self._operations[n].name in (*PRODUCTS, "input")

    def _ancestors(self, roots: list[int], known: set[int]) -> list[int]:
        """The roots and all that they need, in order, without looking behind what is `known`."""
        found = set(roots)
        for n in range(max(roots, default=-1), -1, -1):
            if n in found and n not in known:
                found.update(self._operations[n].operands)
        return sorted(found)
