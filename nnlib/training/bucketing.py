"""Shuffled, padded batches of similar length, as a pure function of the step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from cells.checks import check_count, describe, naming_errors
from nnlib.training.keys import as_key
from nnlib.training.numbers import as_numbers


class Padded(NamedTuple):
    """Sequences as `values` [batch, width, ...], zero after each row's `lengths` [batch]."""

    values: Any
    lengths: Any

    @property
    def mask(self) -> Any:
        """[batch, width], true where a value is real."""
        return self.lengths[:, None] > np.arange(self.values.shape[1])


class Buckets:
    """What `buckets` returns: call it with a step to get a batch."""

    def __init__(self, examples: list, batch_size: int, key: PRNGKeyArray, shapes: int) -> None:
        self._structure, self._fields = _fields(examples)
        self._batch_size = batch_size
        self._seed = np.asarray(jax.random.key_data(key)).tolist()
        self._plan: tuple[int, np.ndarray] | None = None
        self.steps_per_epoch = -(-len(examples) // batch_size)

        lengths = np.stack([field.lengths for field in self._fields], axis=1)
        self._longest = longest = lengths.max(axis=1)
        limits = _limits(longest, batch_size, shapes)
        self._bucket = np.searchsorted(limits, longest)
        # A bucket's last batch is filled from the next, so widths must cover the shorter buckets.
        self._widths = [lengths[longest <= limit].max(axis=0, initial=1) for limit in limits]

    def __call__(self, step: int) -> PyTree:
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
        return self._structure.unflatten(
            field.take(rows, width) for field, width in zip(self._fields, widths, strict=True)
        )


@naming_errors
def buckets(
    examples: Iterable[PyTree], batch_size: int, *, key: PRNGKeyArray, shapes: int = 8
) -> Buckets:
    """Shuffle examples into batches of similar length, padded to at most `shapes` shapes.

    An example is a sequence (a list, or an array with time on axis 0), or a tuple or dict of
    sequences and numbers. A batch has the same structure, with a `Padded` for each sequence and an
    array for each number. The widths are chosen to pad these examples least.

    Each epoch shuffles anew and holds every example. So that all batches are full, up to
    `batch_size - 1` examples, drawn at random, come again; `.once()` repeats none.

    >>> batches = nn.buckets([([7, 8, 9], 1), ([5], 0)], batch_size=2, key=jax.random.key(0))
    >>> [(rows, (words, labels))] = batches.once()
    >>> words.values.tolist(), words.lengths.tolist(), labels.tolist()
    ([[7, 8, 9], [5, 0, 0]], [3, 1], [1, 0])
    """
    check_count("batch_size", batch_size)
    check_count("shapes", shapes)
    examples = list(examples)
    if not examples:
        raise ValueError("buckets needs at least one example, but got none.")
    return Buckets(examples, batch_size, as_key("buckets", key), shapes)


class _Field:
    """One part of every example, stored end to end, so that padding takes no memory."""

    def __init__(self, name: str, parts: Sequence[Any]) -> None:
        arrays = [
            as_numbers("buckets", f"examples[{i}]{name}", part) for i, part in enumerate(parts)
        ]
        # An empty list says nothing of dtype or trailing shape.
        filled = {i: array for i, array in enumerate(arrays) if array.shape != (0,)}
        first = next(iter(filled.values()), np.zeros(0, np.int32))
        for i, array in enumerate(arrays):
            alike = (array.ndim, array.shape[1:]) == (first.ndim, first.shape[1:])
            if not alike and (i in filled or first.ndim == 0):
                raise ValueError(
                    "buckets needs examples that differ only in length (axis 0), but "
                    f"examples[{i}]{name} is {describe(array)} and another is {describe(first)}."
                )
        self.is_sequence = first.ndim > 0
        self.values = np.concatenate([np.atleast_1d(a) for a in filled.values()] or [first])
        self.lengths = np.array([len(a) if a.ndim else 0 for a in arrays], np.int32)
        self.starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    def take(self, rows: np.ndarray, width: int) -> Padded | np.ndarray:
        if not self.is_sequence:
            return self.values[rows]
        shape = len(rows), width, *self.values.shape[1:]
        padded = Padded(np.zeros(shape, self.values.dtype), self.lengths[rows])
        mask = padded.mask
        padded.values[mask] = self.values[(self.starts[rows, None] + np.arange(width))[mask]]
        return padded


def _fields(examples: list) -> tuple[Any, list[_Field]]:
    def is_list(part: Any) -> bool:
        return isinstance(part, list)

    paths, structure = jax.tree.flatten_with_path(examples[0], is_list)
    if not paths:
        raise ValueError(f"buckets needs examples that hold numbers, but got {examples[0]!r}.")
    rows = []
    for i, example in enumerate(examples):
        parts, found = jax.tree.flatten(example, is_list)
        if found != structure:  # type: ignore[operator]
            raise ValueError(
                "buckets needs examples of one structure, whose sequences are lists or arrays, "
                f"but examples[0] is {structure} and examples[{i}] is {found}."
            )
        rows.append(parts)
    names = [jax.tree_util.keystr(path) for path, _ in paths]
    return structure, list(map(_Field, names, zip(*rows, strict=True)))


def _limits(lengths: np.ndarray, batch_size: int, shapes: int) -> np.ndarray:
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
