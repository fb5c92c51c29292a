"""A run in progress: its arrays, its history and its checkpoint."""

import collections
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from cells.checks import describe
from nnlib.training.history import History
from nnlib.training.interrupts import Shield
from nnlib.training.placement import Local
from nnlib.training.run_file import Trained, read_run, write_run
from nnlib.training.step import copy, count_faults, make_step

# Losses are fetched this many at a time, and only once the device has as many more steps queued.
GROUP = 8


class Run:
    """The arrays and history of a run. The host's `step` is ahead of the device and the history."""

    def __init__(
        self,
        model: PyTree,
        loss: Callable,
        optimizer: Any,
        state: PyTree,
        key: PRNGKeyArray,
        path: Path | None,
        placement: Local,
    ) -> None:
        self.key, self.path, self.placement, self.shield = key, path, placement, Shield()
        self.began = time.monotonic()
        model, state = jax.tree.map_with_path(_as_array, {"model": model, "state": state}).values()
        trained = Trained(model, jax.jit(optimizer.init)(model), state)
        trained, self.history = placement.together(lambda: self._resume(trained))
        self.step = self.saved_step = len(self.history.loss)
        self.earlier_seconds = self.history.seconds
        if len(set(found := placement.poll(self.step))) > 1:
            raise ValueError(
                f"fit needs all processes to see the same file at {path}, "
                f"but they would resume from steps {found}."
            )
        with placement.context():
            self.trained = copy(placement.put(trained))
            self.faults = int(count_faults(self.trained))
            recent = np.zeros(GROUP, jax.dtypes.canonicalize_dtype(float))
            *self.counters, self.device_key = placement.replicate(
                (np.int32(self.step), recent, key)
            )
        self.train_step = make_step(loss, optimizer, placement)
        self.unread: collections.deque[tuple[int, jax.Array]] = collections.deque()

    def advance(self, batches: Callable[[int], PyTree], count: int) -> None:
        """Queue `count` steps, and read the losses of the group before."""
        for _ in range(count):
            batch = batches(self.step)
            with self.shield, self.placement.context():
                self.trained, *self.counters = self.train_step(
                    self.trained, *self.counters, self.placement.split(batch), self.device_key
                )
                self.step += 1
        self._read_losses(leave=1)

    def settle(self, validate: Callable[[PyTree], Any] | None) -> None:
        """Wait for the device, check the weights, validate, and write the checkpoint."""
        self._read_losses(leave=0)
        with self.placement.context():
            if int(count_faults(self.trained)) > self.faults:
                raise self._diverged(
                    f"The weights or states after step {self.step - 1} are not finite"
                )
            # The caller may keep the model it validates, so later steps must not overwrite it.
            model = copy(self.trained.model) if validate else None
        try:
            if validate:
                for name, value in _figures(validate(self.placement.hand_back(model))).items():
                    self.history.validation.setdefault(name, {})[self.step] = value
        finally:  # A fault in validation should not cost the training.
            self.history.seconds = self.earlier_seconds + time.monotonic() - self.began
            self._save()

    def is_older_than(self, seconds: float | None) -> bool:
        if seconds is None:
            return False
        return any(self.placement.poll(time.monotonic() - self.began >= seconds))

    def _resume(self, fresh: Trained) -> tuple[Trained, History]:
        if self.path is not None and self.path.exists():
            return read_run(self.path, fresh, self.key)
        return fresh, History()

    def _read_losses(self, *, leave: int) -> None:
        self.unread.append((self.step, self.counters[1]))
        while len(self.unread) > leave:
            step, recent = self.unread[0]
            values = np.asarray(recent).tolist()
            for value in values[GROUP - (step - len(self.history.loss)) :]:
                if not math.isfinite(value):
                    raise self._diverged(f"The loss at step {len(self.history.loss)} is {value}")
                self.history.loss.append(value)
            self.unread.popleft()

    def _save(self) -> None:
        path, placement = self.path, self.placement
        if path is not None and self.step > self.saved_step:
            with placement.context():
                whole = placement.gather(self.trained)
            placement.lead(lambda: write_run(path, whole, self.key, self.history))
            self.saved_step = self.step

    def _diverged(self, what: str) -> FloatingPointError:
        kept = f" {self.path} still holds the first {self.saved_step} steps."
        hint = "Besides divergence, an id, label or length that is out of range gives NaN."
        return FloatingPointError(f"{what}.{kept if self.saved_step else ''} {hint}")


def _as_array(path: Any, leaf: Any) -> Any:
    """Without a weak type, which the first step would drop, and so compile a second time."""
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"fit needs arrays and numbers as leaves, but {name} is {leaf!r:.60}.")
    aval = jax.typeof(leaf)
    if path[0].key == "model" and not jnp.issubdtype(aval.dtype, jnp.inexact):
        raise TypeError(f"fit needs a model of floating arrays, but {name} is {describe(leaf)}.")
    return jnp.asarray(leaf, aval.dtype) if aval.weak_type else leaf


def _figures(result: Any) -> dict[str, float]:
    if result is None:
        return {}
    figures = result if isinstance(result, Mapping) else {"validation": result}
    try:
        return {str(name): float(value) for name, value in figures.items()}
    except (TypeError, ValueError):
        raise TypeError(
            "fit needs validate to return a number or a dict of numbers, "
            f"but it returned {jax.tree.map(describe, result)}."
        ) from None
