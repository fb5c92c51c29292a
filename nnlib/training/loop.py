"""The training loop."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PRNGKeyArray, PyTree

from cells.checks import check_count, naming_errors
from nnlib.training import files
from nnlib.training.history import History
from nnlib.training.interrupts import is_interactive
from nnlib.training.keys import as_key
from nnlib.training.placement import DataParallel, Local
from nnlib.training.progress import Progress
from nnlib.training.run import GROUP, Run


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


@naming_errors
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
    check_count("steps", steps, least=0)
    every = min(max(steps // 10, 1), 1000) if every is None else every
    check_count("every", every)
    _check_arguments(batches, optimizer, seconds)
    placement = Local() if mesh is None else DataParallel(mesh)
    path = None if checkpoint is None else Path(checkpoint)
    run = Run(model, loss, optimizer, state, as_key(key), path, placement)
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
                run.advance(batches, min(GROUP, pause - run.step))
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
