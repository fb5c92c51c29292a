"""Which axes of a function's arguments can have any size, found by tracing it with them free."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from cells.checks import Unmet

T = TypeVar("T")

# How many ways to divide one set of axes are tried. Their number doubles with each axis.
_ATTEMPTS = 32


class Axis(NamedTuple):
    input: int
    position: int


Group = frozenset[Axis]  # Axes that always have one size.


def free_types(
    trace: Callable[[list[ShapeDtypeStruct]], object],
    examples: list[ShapeDtypeStruct],
    names: list[str],
    used: Sequence[bool],
) -> list[ShapeDtypeStruct]:
    """The `examples`, with a symbolic size for each axis that `trace` accepts one for.

    Axes of one size and position are tried together first. One at a time, they could pass by
    luck: with two rows, any number of rows can be reshaped to `[2, -1]`.
    """
    search = _Search(trace, examples, names)
    by_size: dict[int, set[Axis]] = defaultdict(set)
    for index, example in enumerate(examples):
        for position, size in enumerate(example.shape):
            if position < 2 or not search.holds_features(Axis(index, position)):
                by_size[size].add(Axis(index, position))
    for axes in by_size.values():
        search.adopt(_by_position(axes))
        search.refuse_if_stuck(axes - search.freed)
        # A length may equal a size of the model by chance.
        rest = sorted(axes - search.freed)
        search.adopt(map(frozenset, _subsets(rest, len(rest))))
    for group in list(search.groups):
        search.split(group, sorted(axis for axis in group if used[axis.input]))
    return search.types(search.groups)


def _subsets(items: Sequence[T], most: int) -> Iterator[tuple[T, ...]]:
    """The first few that are not empty, smallest first."""
    every = (itertools.combinations(items, count) for count in range(1, most + 1))
    return itertools.islice(itertools.chain.from_iterable(every), _ATTEMPTS)


def _by_position(axes: set[Axis]) -> Iterator[Group]:
    positions = sorted({axis.position for axis in axes})
    for chosen in _subsets(positions, len(positions)):
        yield frozenset(axis for axis in axes if axis.position in chosen)


class _Search:
    def __init__(
        self,
        trace: Callable[[list[ShapeDtypeStruct]], object],
        examples: list[ShapeDtypeStruct],
        names: list[str],
    ) -> None:
        self.trace, self.examples, self.names = trace, examples, names
        self.scope = jax.export.SymbolicScope()
        self.groups: list[Group] = []
        self.errors: dict[Group, Exception] = {}

    @property
    def freed(self) -> Group:
        return frozenset().union(*self.groups)

    def holds_features(self, axis: Axis) -> bool:
        example = self.examples[axis.input]
        return 0 < axis.position == example.ndim - 1 and jnp.issubdtype(example.dtype, jnp.floating)

    def adopt(self, candidates: Iterable[Group]) -> None:
        """Free each of the candidates that can be."""
        for group in candidates:
            if group in self.errors or group & self.freed:
                continue
            if error := self._error(self.types([*self.groups, group])):
                self.errors[group] = error
            else:
                self.groups.append(group)

    def refuse_if_stuck(self, axes: set[Axis]) -> None:
        """A batch or time axis that can have another size, but not any, is not quietly fixed."""
        for group in _by_position(axes):
            leading = [a for a in sorted(group) if a.position < 2 and not self.holds_features(a)]
            doubled = {a: 2 * self.examples[a.input].shape[a.position] for a in group}
            if leading and group in self.errors and not self._error(self._resized(doubled)):
                error, (index, position) = self.errors[group], leading[0]
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                raise Unmet(
                    f"a function that takes any size in axis {position} of {self.names[index]}",
                    f"one that raises {type(error).__name__} for a symbolic size: {cause}. Say "
                    "which sizes are free with shapes=, or keep them all fixed with shapes='...'",
                )

    def split(self, group: Group, used: list[Axis]) -> None:
        """Separate axes whose sizes in the examples are equal only by chance."""
        for part in map(frozenset, _subsets(used, len(used) // 2)):
            groups = [*(each for each in self.groups if each != group), group - part, part]
            if not self._error(self.types(groups)):
                self.groups = groups
                for each in part, group - part:
                    self.split(each, [axis for axis in used if axis in each])
                return

    def types(self, groups: list[Group]) -> list[ShapeDtypeStruct]:
        """Each group's size is named after its first axis, as in `x_0`."""
        sizes: dict[Axis, int] = {}
        for group in sorted(groups, key=min):
            first = min(group)
            name = re.sub(r"\W", "_", f"{self.names[first.input]}_{first.position}", flags=re.ASCII)
            while name in map(str, sizes.values()):
                name += "_"
            (size,) = jax.export.symbolic_shape(name, scope=self.scope)
            sizes |= dict.fromkeys(group, cast(int, size))
        return self._resized(sizes)

    def _resized(self, sizes: dict[Axis, int]) -> list[ShapeDtypeStruct]:
        return [
            ShapeDtypeStruct([sizes.get(Axis(i, k), n) for k, n in enumerate(x.shape)], x.dtype)
            for i, x in enumerate(self.examples)
        ]

    def _error(self, types: list[ShapeDtypeStruct]) -> Exception | None:
        try:
            self.trace(types)
        except Exception as error:  # The examples trace, so whatever this is, the sizes caused it.
            return error
        return None
