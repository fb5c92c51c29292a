"""Shuffled, padded batches of similar length, as a pure function of the step."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PRNGKeyArray, PyTree

from cells.checks import Unmet, check_count, describe, naming_errors
from nnlib.training.keys import as_key
from nnlib.training.numbers import as_numbers
from nnlib.training.padded import nest


class Buckets:
    """What `buckets` returns: call it with a step to get a batch. It has `steps_per_epoch`."""

    def __init__(self, examples: list, batch_size: int, key: PRNGKeyArray, shapes: int) -> None:
        self._structure, self._fields = _fields(examples)
        self._batch_size = batch_size
        self._seed = np.asarray(jax.random.key_data(key)).tolist()
        self._plan: tuple[int, np.ndarray] | None = None
        self.steps_per_epoch = -(-len(examples) // batch_size)

        self._longest = longest = np.max([field.lengths for field in self._fields], axis=0)
        limits = _best_widths(longest, batch_size, shapes)
        self._bucket = np.searchsorted(limits, longest)
        # A bucket's last batch is filled from the next, so widths must cover the shorter buckets.
        extents = [field.extents() for field in self._fields]
        self._widths = [
            [each[longest <= limit].max(axis=0, initial=1).tolist() for each in extents]
            for limit in limits
        ]

    def __call__(self, step: int) -> PyTree:
        """That step's batch, which is the same at every call."""
        epoch, index = divmod(step, self.steps_per_epoch)
        plan = self._plan
        if plan is None or plan[0] != epoch:
            plan = self._plan = epoch, self._shuffle(epoch)
        return self._batch(plan[1][index])

    def once(self) -> Iterator[tuple[np.ndarray, PyTree]]:
        """Every example exactly once, for evaluation: pairs of their positions and their batch.

        The longest come first, and the last batch may have fewer rows.
        """
        order = np.argsort(-self._longest, kind="stable")
        for start in range(0, len(order), self._batch_size):
            rows = order[start : start + self._batch_size]
            yield rows, self._batch(rows)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """The examples of each of an epoch's batches, as [steps_per_epoch, batch_size]."""
        # Unlike Generator's, RandomState's numbers are the same in every release of NumPy.
        random = np.random.RandomState([*self._seed, epoch])
        size = self.steps_per_epoch * self._batch_size
        order = np.resize(random.permutation(len(self._bucket)), size)
        order = order[np.argsort(self._bucket[order], kind="stable")]
        return random.permutation(order.reshape(-1, self._batch_size))

    def _batch(self, rows: np.ndarray) -> PyTree:
        widths = self._widths[self._bucket[rows].max()]
        parts = (field.take(rows, each) for field, each in zip(self._fields, widths, strict=True))
        return self._structure.unflatten(
            nest(values, *lengths) if lengths else values for values, *lengths in parts
        )


@naming_errors
def buckets(
    examples: Iterable[PyTree], batch_size: int, *, key: PRNGKeyArray, shapes: int = 8
) -> Buckets:
    """Shuffle examples into batches of similar length, padded to at most `shapes` shapes.

    An example is a sequence (a list, or an array with time on axis 0), or a tuple or dict of
    sequences and numbers. A batch has the same structure, with a `Padded` for each sequence and an
    array for each number. The widths are chosen to pad these examples least.

    A list may hold sequences, such as the characters of each word. They are padded too, and the
    `Padded` has their lengths in `.inner`. Those lengths are one more array in the batch, unless
    the items are floats or tuples that all have one length, which count as vectors.

    Each epoch shuffles anew and holds every example. So that all batches are full, up to
    `batch_size - 1` examples, drawn at random, come again; `.once()` repeats none.

    >>> batches = nn.buckets([([7, 8, 9], 1), ([5], 0)], batch_size=2, key=jax.random.key(0))
    >>> [(rows, (words, labels))] = batches.once()
    >>> words.values.tolist(), words.lengths.tolist(), labels.tolist()
    ([[7, 8, 9], [5, 0, 0]], [3, 1], [1, 0])
    >>> letters = nn.buckets([[[1, 2], [3]]], batch_size=1, key=jax.random.key(0))(0)
    >>> letters.values.tolist(), letters.lengths.tolist(), letters.inner.lengths.tolist()
    ([[[1, 2], [3, 0]]], [2], [[2, 1]])
    """
    check_count("batch_size", batch_size)
    check_count("shapes", shapes)
    examples = list(examples)
    if not examples:
        raise Unmet("at least one example", "none")
    return Buckets(examples, batch_size, as_key(key), shapes)


class _Field:
    """One part of every example, stored end to end, so that padding takes no memory.

    The `items` of nested sequences are a field in their turn, unless they all have one length.
    """

    def __init__(self, name: Callable[[int], str], parts: Sequence) -> None:
        def item_name(index: int) -> str:
            owner = int(np.searchsorted(self.starts, index, side="right")) - 1
            return f"{name(owner)}[{index - self.starts[owner]}]"

        items = None
        try:
            items, self.is_sequence = _end_to_end(name, parts)
        except Unmet as unmet:
            if unmet.kind is TypeError or not _may_be_nested(parts):
                raise
            self.is_sequence = True
        counts = list(map(len, parts)) if self.is_sequence else [0] * len(parts)
        self.lengths = np.array(counts, np.int32)
        self.starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        self.items: np.ndarray | _Field = (
            _Field(item_name, list(itertools.chain.from_iterable(parts)))
            if items is None
            else items
        )
        # Ids get inner lengths even if all are equal, so that a batch's structure does not vary.
        holds_ids = items is not None and items.ndim > 1 and items.dtype.kind in "iu"
        self._equal_levels = max(map(_inner_levels, parts)) if holds_ids else 0

    def extents(self) -> np.ndarray:
        """[parts, levels]: the longest sequence at each level of each part."""
        if not isinstance(self.items, _Field):
            return self.lengths[:, None]
        of_items = self.items.extents()
        inner = np.zeros((len(self.lengths), of_items.shape[1]), np.int32)
        np.maximum.at(inner, np.repeat(np.arange(len(inner)), self.lengths), of_items)
        return np.column_stack([self.lengths, inner])

    def take(self, rows: np.ndarray, widths: list[int]) -> list[np.ndarray]:
        """The values of `rows`, padded to a width for each level, and then each level's lengths."""

        def items(index: np.ndarray) -> list[np.ndarray]:
            if isinstance(self.items, _Field):
                return self.items.take(index, widths[1:])
            values = self.items[index]
            axes = range(1, 1 + self._equal_levels)
            return [values, *(np.full(values.shape[:n], values.shape[n], np.int32) for n in axes)]

        def pad(part: np.ndarray) -> np.ndarray:
            padded = np.zeros((*mask.shape, *part.shape[1:]), part.dtype)
            padded[mask] = part
            return padded

        if not self.is_sequence:
            return items(rows)
        lengths, positions = self.lengths[rows], np.arange(widths[0])
        mask = lengths[:, None] > positions
        values, *inner_lengths = map(pad, items((self.starts[rows, None] + positions)[mask]))
        return [values, lengths, *inner_lengths]


def _end_to_end(name: Callable[[int], str], parts: Sequence) -> tuple[np.ndarray, bool]:
    """The parts joined along axis 0, and whether they are sequences rather than numbers."""
    arrays = [as_numbers(name(i), part) for i, part in enumerate(parts)]
    # An empty list says nothing of dtype or trailing shape.
    filled = {i: array for i, array in enumerate(arrays) if array.shape != (0,)}
    first = next(iter(filled.values()), np.zeros(0, np.int32))
    for i, array in enumerate(arrays):
        alike = (array.ndim, array.shape[1:]) == (first.ndim, first.shape[1:])
        if not alike and (i in filled or first.ndim == 0):
            raise Unmet(
                "examples that differ only in length (axis 0)",
                f"{describe(array)} at {name(i)}, and {describe(first)} in another",
            )
    joined = np.concatenate([np.atleast_1d(array) for array in filled.values()] or [first])
    # NumPy takes `[[], []]` for floats, which could not serve as ids.
    if not joined.size and isinstance(parts[0], list):
        joined = joined.astype(np.int32)
    return joined, first.ndim > 0


def _inner_levels(part: object) -> int:
    """How many levels of sequences lie inside `part`. An array's later axes are not levels."""
    if isinstance(part, list) and part and not isinstance(part[0], tuple) and np.ndim(part[0]):
        return 1 + _inner_levels(part[0])
    return 0


def _may_be_nested(parts: Sequence) -> bool:
    """Arrays of unequal trailing shapes are more likely a slip, so some part must be a list."""
    is_list = [isinstance(part, list) for part in parts]
    return any(is_list) and all(
        listed or np.ndim(part) > 1 for listed, part in zip(is_list, parts, strict=True)
    )


def _fields(examples: list) -> tuple[PyTreeDef, list[_Field]]:
    def is_list(part: object) -> bool:
        return isinstance(part, list)

    def field(path: jax.tree_util.KeyPath, parts: Sequence) -> _Field:
        name = jax.tree_util.keystr(path)
        return _Field(lambda i: f"examples[{i}]{name}", parts)

    pairs, structure = jax.tree.flatten_with_path(examples[0], is_list)
    if not pairs:
        raise Unmet("examples that hold numbers", repr(examples[0]))
    rows = []
    for i, example in enumerate(examples):
        parts, found = jax.tree.flatten(example, is_list)
        if found != structure:  # type: ignore[operator]
            raise Unmet(
                "examples of one structure, whose sequences are lists or arrays",
                f"{structure} at examples[0] and {found} at examples[{i}]",
            )
        rows.append(parts)
    return structure, list(map(field, (path for path, _ in pairs), zip(*rows, strict=True)))


def _best_widths(lengths: np.ndarray, batch_size: int, shapes: int) -> np.ndarray:
    """At most `shapes` ascending widths that pad batches of sorted `lengths` least."""
    needed = np.sort(np.sort(lengths)[::-1][::batch_size])
    widths = np.unique(needed)
    # The search below is quadratic, and finer choices than these gain nothing.
    widths = widths[::-1][:: -(-len(widths) // 512)][::-1]
    held = np.searchsorted(needed, widths, side="right")
    # added[i, j] is the size of a bucket of widths[j] that follows one of widths[i].
    added = np.where(held[:, None] <= held, (held - held[:, None]) * widths, np.inf)
    cost, choices = held * widths, []
    for _ in range(min(shapes, len(widths)) - 1):
        totals = cost[:, None] + added
        cost = totals.min(axis=0)
        choices.append(totals.argmin(axis=0))
    chosen = [len(widths) - 1]
    for previous in reversed(choices):
        chosen.append(previous[chosen[-1]])
    return np.unique(widths[chosen])
