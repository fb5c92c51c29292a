"""The training loop."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from numbers import Real
from pathlib import Path

import jax
from jaxtyping import PRNGKeyArray, PyTree

from cells.checks import Unmet, check_count, naming_errors
from nnlib.training import files
from nnlib.training.feeding import Batches, Exhausted, check_batches
from nnlib.training.freezing import Frozen
from nnlib.training.history import History
from nnlib.training.interrupts import is_interactive
from nnlib.training.keys import as_key
from nnlib.training.placement import DataParallel, Local
from nnlib.training.progress import Progress
from nnlib.training.run import STEPS_PER_FETCH, Run, Validate
from nnlib.training.updating import Optimizer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """A run after `step` steps, which are fewer than were asked for if it stopped early.

    `model`, `state` and `optimizer_state` are those after the last step, and `history` is a
    `History`. `finished` is false if `seconds` or an interrupt paused it. With `patience`,
    `best` is the model that validated best, after `best_step` steps; otherwise both are None.
    """

    model: PyTree
    history: History
    state: PyTree
    optimizer_state: PyTree
    step: int
    finished: bool
    best: PyTree
    best_step: int | None

    def __repr__(self) -> str:
        return f"FitResult({self.history})"


@naming_errors
def fit(
    model: PyTree,
    loss: Callable,
    batches: Batches,
    optimizer: Optimizer,
    *,
    key: PRNGKeyArray,
    steps: int,
    state: PyTree = None,
    has_aux: bool = False,
    frozen: Frozen = None,
    validate: Validate | None = None,
    patience: int | None = None,
    checkpoint: files.PathLike | None = None,
    mesh: jax.sharding.Mesh | None = None,
    every: int | None = None,
    seconds: float | None = None,
    progress: bool = True,
) -> FitResult:
    """Train a copy of `model` until it has taken `steps` steps in all.

    Step `i` descends `loss(model, batches(i), jax.random.fold_in(key, i))`.

    A loss, weight or state that is not finite raises `FloatingPointError` and leaves the checkpoint
    as it was. Any other error writes the checkpoint first. So does an interrupt, after which a
    notebook gets the result, and a script stops.

    >>> def loss(model, batch, key):
    ...     return (model["w"] - batch) ** 2
    >>> result = nn.fit(
    ...     {"w": jnp.zeros(())}, loss, lambda step: 3.0, nn.optim.sgd(0.25),
    ...     key=jax.random.key(0), steps=3, progress=False,
    ... )
    >>> result.history.loss, float(result.model["w"])
    ([9.0, 2.25, 0.5625], 2.625)

    Args:
        model: A pytree of layers and floating arrays. Any other leaf must be `frozen`.
        loss: `loss(model, batch, key)` returns a number.
        batches: A function of the step, or an iterable, which starts again when it ends.
        optimizer: From `nn.optim` or optax.
        key: A PRNG key. A run resumes only with the key that it began with.
        steps: The total to reach, counting those already in the checkpoint.
        state: Carried between steps without a gradient. Then `loss(model, batch, key, state)`
            returns `(number, new state)`.
        has_aux: The loss also returns a dict of numbers, last, which goes to `history.aux`.
        frozen: The parts that stay as they are. Give a name as `nn.summary` shows it, a list of
            names, booleans in the form of the model, or a function of the model that returns those.
        validate: `validate(model)` returns a number or a dict of numbers.
        patience: Stop when the first of those numbers has not fallen for this many validations.
            Lower must be better, so put a loss or an error rate first, and not an accuracy.
        checkpoint: A file to write, and to resume from if it exists.
        mesh: Devices among which axis 0 of each batch is split.
        every: Steps between validations and checkpoints, which also come at the end. By default a
            tenth of `steps`, at most 1,000.
        seconds: Pause the run after this long.
        progress: Print a line at each validation, and show a bar in terminals and notebooks.
    """
    check_count("steps", steps, least=0)
    every = min(max(steps // 10, 1), 1000) if every is None else every
    plan = _Plan(steps, every, seconds, validate, patience)
    _check_arguments(loss, batches, optimizer, plan)
    placement = Local() if mesh is None else DataParallel(mesh)
    path = None if checkpoint is None else files.as_path("checkpoint", checkpoint)
    run = Run(
        model,
        loss,
        batches,
        optimizer,
        key=as_key(key),
        state=state,
        frozen=frozen,
        has_aux=bool(has_aux),
        path=path,
        placement=placement,
    )
    display = Progress(run.history, steps, shown=progress and placement.is_first_process)
    listening = run.interrupts.listening(sigterm=path is not None and placement.is_only_process)
    with contextlib.closing(display), contextlib.closing(run), listening:
        try:
            finished = _train(run, plan, path, display)
        except KeyboardInterrupt:
            if not run.save_after_error():
                raise
            display.say("interrupted")
            if not is_interactive():
                raise
            finished = False
        except BaseException as error:
            try:
                run.save_after_error()
            except Exception as failure:  # The first error is the one to report.
                if str(failure) != str(error):
                    error.add_note(f"fit could not keep the last steps: {failure!r}")
            raise
    best, best_step = (run.best.model, run.best.step) if run.best else (None, None)
    (model, optimizer_state, state), best = placement.to_callers_mesh((run.trained, best))
    return FitResult(
        model, run.history, state, optimizer_state, run.step, finished, best, best_step
    )


@dataclasses.dataclass(frozen=True)
class _Plan:
    """When to validate, and when to stop."""

    steps: int
    every: int
    seconds: float | None
    validate: Validate | None
    patience: int | None

    def validate_and_save(self, run: Run) -> None:
        run.validate_and_save(self.validate, keep_best=self.patience is not None)

    def is_done(self, run: Run) -> bool:
        return run.step >= self.steps or run.is_out_of_patience(self.patience, self.every)

    def owes_validation(self, run: Run) -> bool:
        """Whether an earlier call stopped before validating, or validated and kept no best."""
        if self.patience is not None and run.history.validation and not run.best:
            return True
        is_due = run.step >= self.steps or (run.step > 0 and run.step % self.every == 0)
        return is_due and not any(run.step in at for at in run.history.validation.values())


def _train(run: Run, plan: _Plan, path: Path | None, display: Progress) -> bool:
    """Take the steps of one call. Returns whether the run is finished."""
    if run.placement.all_gather(plan.owes_validation(run))[0]:
        plan.validate_and_save(run)
    if plan.is_done(run):
        if run.step:
            _warn(
                f"fit took no step, because {path} holds a finished run of {run.step:,} steps. "
                "Raise steps or patience to go on, or give another path to start a new run."
            )
        return True
    if run.step:
        display.say(f"resuming from {path}")
    if path is not None:
        run.placement.in_first_process(lambda: files.check_writable(path))

    last_report, done, paused = run.step, False, False
    while not (done or paused):
        due = min(plan.steps, (run.step // plan.every + 1) * plan.every)
        try:
            run.advance(min(STEPS_PER_FETCH, due - run.step))
        except Exhausted:
            done = True
        paused = run.is_out_of_time(plan.seconds)
        if run.step > last_report and (run.step == due or done or paused):
            plan.validate_and_save(run)
            display.report()
            last_report, done = run.step, done or plan.is_done(run)
        display.advance()

    if done and run.step < plan.steps:
        if not plan.is_done(run):
            _warn(f"fit stopped after {run.step:,} of {plan.steps:,} steps: batches ran out.")
        elif run.best:
            display.say(f"stopping, as {run.best.metric} was lowest at step {run.best.step:,}")
    return done


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # The caller of fit.


def _check_arguments(loss: Callable, batches: Batches, optimizer: Optimizer, plan: _Plan) -> None:
    if not callable(loss):
        raise Unmet("loss to be a function", f"{loss!r:.60}", TypeError)
    check_batches(batches)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise Unmet("an optimizer such as nnlib.optim.adam(1e-3)", repr(optimizer), TypeError)
    check_count("every", plan.every)
    if plan.seconds is not None and not (isinstance(plan.seconds, Real) and plan.seconds > 0):
        raise Unmet("seconds to be positive", repr(plan.seconds))
    if plan.validate is not None and not callable(plan.validate):
        raise Unmet("validate to be a function of the model", f"{plan.validate!r:.60}", TypeError)
    if plan.patience is not None:
        check_count("patience", plan.patience)
        if plan.validate is None:
            raise Unmet("validate= along with patience=", "no validate")
