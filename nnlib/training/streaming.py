"""Contiguous windows of one long sequence, as a pure function of the step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from cells.checks import Unmet, check_count, describe, naming_errors
from nnlib.training.numbers import as_numbers
from nnlib.training.padded import Array


class Window(NamedTuple):
    """A batch from `streams`: `inputs`, `targets` and `reset`, each [batch, length]."""

    inputs: Array
    targets: Array
    reset: Array


class Streams:
    """What `streams` returns: call it with a step to get a `Window`. It has `steps_per_epoch`."""

    def __init__(self, tokens: np.ndarray, batch_size: int, length: int) -> None:
        each = len(tokens) // batch_size
        self._rows = tokens[: batch_size * each].reshape(batch_size, each, *tokens.shape[1:])
        self._length = length
        self.steps_per_epoch = (each - 1) // length

    def __call__(self, step: int) -> Window:
        """That step's window of each stream."""
        start = step % self.steps_per_epoch * self._length
        window = self._rows[:, start : start + self._length + 1]
        reset = np.zeros((len(window), self._length), bool)
        reset[:, 0] = start == 0
        return Window(window[:, :-1].copy(), window[:, 1:].copy(), reset)


@naming_errors
def streams(tokens: ArrayLike | Sequence[int], batch_size: int, length: int) -> Streams:
    """Cut one long sequence into `batch_size` contiguous streams, read `length` at a time.

    Each row of a batch continues the same row of the batch before, so a recurrent state can be
    carried. `targets` is `inputs` one token later. `reset` marks the first token of each epoch, for
    a recurrent layer's `reset=`. What does not fill a whole last window is left out.

    >>> batches = nn.streams(np.arange(10), batch_size=2, length=2)
    >>> batches.steps_per_epoch, batches(1).inputs.tolist(), batches(1).targets.tolist()
    (2, [[2, 3], [7, 8]], [[3, 4], [8, 9]])
    """
    check_count("batch_size", batch_size)
    check_count("length", length)
    array = as_numbers("tokens", tokens)
    needed = batch_size * (length + 1)
    if array.ndim == 0 or len(array) < needed:
        raise Unmet(
            f"at least batch_size * (length + 1) = {needed} tokens along axis 0", describe(array)
        )
    return Streams(array, batch_size, length)
