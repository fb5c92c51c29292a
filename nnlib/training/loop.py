"""The training loop."""

import collections
import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from nnlib.layers.layer import describe
from nnlib.training import files
from nnlib.training.checks import as_key, check_counts
from nnlib.training.history import History
from nnlib.training.interrupts import Shield, is_interactive
from nnlib.training.placement import DataParallel, Local
from nnlib.training.progress import Progress
from nnlib.training.run_file import Trained, read_run, write_run
from nnlib.training.step import copy, count_faults, make_step

# Losses are fetched this many at a time, and only once the device has as many more steps queued.
_GROUP = 8


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """A run after `step` steps, which are fewer than were asked for if it stopped early."""

    model: PyTree
    history: History
    state: PyTree
    optimizer_state: PyTree
    step: int

    def __repr__(self) -> str:
        return f"FitResult({self.history})"


def fit(
    model: PyTree,
    loss: Callable,
    batches: Callable[[int], PyTree],
    optimizer: Any,
    *,
    key: PRNGKeyArray,
    steps: int,
    state: PyTree = None,
    validate: Callable[[PyTree], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: jax.sharding.Mesh | None = None,
    every: int | None = None,
    seconds: float | None = None,
    progress: bool = True,
) -> FitResult:
    """Train a copy of `model` until it has taken `steps` steps in all.

    Step `i` descends `loss(model, batches(i), jax.random.fold_in(key, i))`. With `state`, the loss
    takes that too and returns `(number, new state)`. `optimizer` is from `nnlib.optim` or optax.

    After each `every` steps (by default a tenth of the run, at most 1,000) and at the end,
    `validate(model)` gives a number or a dict of numbers, and `checkpoint` is written. If that file
    exists, the run resumes from it. `seconds` ends this call early. With `mesh`, axis 0 of each
    batch is split among its devices.

    A loss or weight that is not finite raises `FloatingPointError` and leaves the checkpoint as it
    was. An interrupt writes the checkpoint; then a notebook gets the result, and a script stops.

    >>> def loss(model, batch, key):
    ...     return (model["w"] - batch) ** 2
    >>> result = nn.fit(
    ...     {"w": 0.0}, loss, lambda step: 3.0, nn.optim.sgd(0.25),
    ...     key=jax.random.key(0), steps=3, progress=False,
    ... )
    >>> result.history.loss, float(result.model["w"])
    ([9.0, 2.25, 0.5625], 2.625)
    """
    check_counts("fit", least=0, steps=steps)
    every = min(max(steps // 10, 1), 1000) if every is None else every
    check_counts("fit", every=every)
    _check_arguments(batches, optimizer, seconds)
    placement = Local() if mesh is None else DataParallel(mesh)
    path = None if checkpoint is None else Path(checkpoint)
    run = _Run(model, loss, optimizer, state, as_key("fit", key), path, placement)
    display = Progress(run.history, steps, shown=progress and placement.leads)

    with contextlib.closing(display), run.shield.listening():
        if run.step:
            display.say(f"{'resuming from' if run.step < steps else 'finished in'} {path}")
        if path is not None and run.step < steps:
            placement.lead(lambda: files.check_writable(path))
        try:
            stopping = run.step >= steps
            if stopping and not any(run.step in at for at in run.history.validation.values()):
                run.settle(validate)
            while not stopping:
                pause = min(steps, (run.step // every + 1) * every)
                run.advance(batches, min(_GROUP, pause - run.step))
                stopping = run.step == steps or run.is_older_than(seconds)
                if run.step == pause or stopping:
                    run.settle(validate)
                    display.report()
                display.advance()
        except KeyboardInterrupt:
            # Other processes may be at other steps, so a run across processes cannot be saved.
            if run.shield.broken or not placement.alone:
                raise
            run.settle(None)
            display.say("interrupted")
            if not is_interactive():
                raise
    model, optimizer_state, state = placement.hand_back(run.trained)
    return FitResult(model, run.history, state, optimizer_state, run.step)


class _Run:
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
            recent = np.zeros(_GROUP, jax.dtypes.canonicalize_dtype(float))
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
            for value in values[_GROUP - (step - len(self.history.loss)) :]:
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
        return FloatingPointError(f"{what}.{kept if self.saved_step else ''}")


def _check_arguments(batches: Any, optimizer: Any, seconds: float | None) -> None:
    if not callable(batches):
        raise TypeError(
            f"fit needs batches to be a function of the step, but got a {type(batches).__name__}. "
            "Use nnlib.streams, nnlib.buckets, or lambda step: data[step % len(data)]."
        )
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"fit needs an optimizer such as nnlib.optim.adam(1e-3), but got {optimizer!r}."
        )
    if seconds is not None and not seconds > 0:
        raise ValueError(f"fit needs seconds to be positive, but got {seconds!r}.")


def _as_array(path: Any, leaf: Any) -> Any:
    """Without a weak type, which the first step would drop, and so compile a second time."""
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        raise TypeError(f"fit needs arrays and numbers as leaves, but {name} is {leaf!r:.60}.")
    aval = jax.typeof(leaf)
    return jax.numpy.asarray(leaf, aval.dtype) if aval.weak_type else leaf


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
