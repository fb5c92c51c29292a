"""The batch of each step, from a function or an iterable."""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import PyTree

from cells.checks import Unmet, describe, is_key
from nnlib.interop.torch_weights import to_numpy
from nnlib.training.numbers import holds_numbers

Batches = Callable[[int], PyTree] | Iterable[PyTree]
_END = object()
# For each checkpoint, the iterator that it was last given, which stands where that call left it.
_LAST_ITERATOR: dict[Path, Callable[[], object]] = {}


class Exhausted(Exception):
    """The iterable has no more batches."""


class Bookmark(NamedTuple):
    """What an iterator's `get_state()` gave after `step` batches: bytes, or else as JSON."""

    step: int
    state: bytes | str


@runtime_checkable
class _Stateful(Protocol):
    def get_state(self) -> object: ...
    def set_state(self, state: object) -> None: ...


def check_batches(batches: Batches) -> None:
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not callable(batches) and (not iterable or isinstance(batches, str | bytes | Mapping)):
        needed = "batches to be a function of the step, or an iterable of batches"
        raise Unmet(needed, f"a {type(batches).__name__}", TypeError)


class Feed:
    """Call it with consecutive steps. An iterable starts again whenever it ends.

    To resume, it goes to the bookmark if it can, and then reads and drops batches up to the step.
    Going through the earlier epochs too brings a seeded shuffle to where it was.
    """

    def __init__(
        self, batches: Batches, checkpoint: Path | None, bookmark: Bookmark | None
    ) -> None:
        self._batches, self._checkpoint = batches, checkpoint
        self.bookmark = None if callable(batches) else bookmark
        self._iterator: Iterator[PyTree] | None = None
        self._taken = 0

    def __call__(self, step: int) -> PyTree:
        batch = self._batches(step) if callable(self._batches) else self._take(self._batches, step)
        return jax.tree.map(_snapshot, batch)

    def update_bookmark(self) -> None:
        """Move the bookmark here, if the iterator has a state that can be stored, as Grain's do."""
        if not isinstance(self._iterator, _Stateful):
            return
        state = self._iterator.get_state()
        if isinstance(state, bytes):
            self.bookmark = Bookmark(self._taken, state)
            return
        with contextlib.suppress(TypeError, ValueError):
            if json.loads(text := json.dumps(state)) == state:
                self.bookmark = Bookmark(self._taken, text)

    def _take(self, batches: Iterable[PyTree], step: int) -> PyTree:
        if self._iterator is None:
            self._iterator = self._open(batches, step)
        while True:
            batch = next(self._iterator, _END)
            if batch is _END:
                self._iterator = iter(batches)
                batch = next(self._iterator, _END)
            if batch is _END:
                if self._taken == step > 0:
                    raise Exhausted
                needed = f"the {step:,} batches that the checkpoint has seen" if step else "a batch"
                raise Unmet(f"batches to give at least {needed}", f"{self._taken:,}")
            self._taken += 1
            if self._taken > step:
                return batch

    def _open(self, batches: Iterable[PyTree], step: int) -> Iterator[PyTree]:
        iterator = iter(batches)
        goes_on = iterator is batches and _is_last_iterator(self._checkpoint, iterator)
        if self.bookmark and isinstance(iterator, _Stateful):
            self._taken, state = self.bookmark
            iterator.set_state(state if isinstance(state, bytes) else json.loads(state))
        elif goes_on:
            self._taken = step
        return iterator


def _is_last_iterator(checkpoint: Path | None, iterator: Iterator[PyTree]) -> bool:
    """Whether the previous call with this checkpoint got this very iterator. Remembers this one."""
    if checkpoint is None:
        return False
    last = _LAST_ITERATOR.get(checkpoint)
    try:
        _LAST_ITERATOR[checkpoint] = weakref.ref(iterator)
    except TypeError:  # Python's built-in iterators have no weak references.
        _LAST_ITERATOR[checkpoint] = lambda: iterator
    return last is not None and last() is iterator


def _snapshot(leaf: PyTree) -> PyTree:
    """A copy, because the loader may reuse the memory before the queued step reads it."""
    if isinstance(leaf, int | float | complex):
        return leaf
    if isinstance(leaf, jax.Array):
        # On a CPU, `jnp.asarray(buffer)` shares the buffer's memory.
        on_cpu = leaf.is_fully_addressable and next(iter(leaf.devices())).platform == "cpu"
        if not on_cpu or leaf.weak_type or is_key(leaf):
            return leaf
        return jax.device_put(np.array(leaf), leaf.sharding) if leaf.committed else np.array(leaf)
    array = to_numpy(leaf)
    if not (holds_numbers(array) and hasattr(leaf, "__array__")):
        raise Unmet("batches of arrays and numbers", f"{describe(leaf):.60} in one", TypeError)
    return array.copy()
