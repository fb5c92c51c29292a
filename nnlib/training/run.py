"""A run in progress: its arrays, its history and its checkpoint."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from cells.checks import Unmet, outline
from nnlib.training import early_stopping, paths
from nnlib.training.early_stopping import Best
from nnlib.training.feeding import Batches, Feed
from nnlib.training.finite import FiniteCheck
from nnlib.training.forbidden import Forbidden
from nnlib.training.freezing import Frozen, Partition
from nnlib.training.history import History
from nnlib.training.interrupts import DeferredInterrupts
from nnlib.training.optimizer_kind import optimizer_kind
from nnlib.training.placement import Local, Trained
from nnlib.training.run_file import RunFile, Saved
from nnlib.training.step import Carry, Metrics, copy, make_step
from nnlib.training.updating import Optimizer

# Losses are fetched this many at a time, and only once the device has as many more steps queued.
STEPS_PER_FETCH = 8

Validate = Callable[[PyTree], object]


class Run:
    """`step` counts the steps that are queued, so it may be ahead of the device and the history."""

    def __init__(
        self,
        model: PyTree,
        loss: Callable,
        batches: Batches,
        optimizer: Optimizer,
        *,
        key: PRNGKeyArray,
        state: PyTree,
        frozen: Frozen,
        has_aux: bool,
        path: Path | None,
        placement: Local,
    ) -> None:
        self.placement, self.interrupts = placement, DeferredInterrupts()
        self._began = time.monotonic()
        self._partition = Partition(model, frozen)
        self._file = None if path is None else RunFile(path, key, optimizer_kind(optimizer))

        trainable, arrays = self._partition.split(model)
        trainable, arrays = _as_arrays("model", (trainable, arrays))
        state = _as_arrays("state", state)
        forbidden = Forbidden(trainable)
        self._train_step = make_step(
            loss, optimizer, self._partition, forbidden, placement, has_aux=has_aux
        )
        fresh = Trained(trainable, jax.jit(optimizer.init)(forbidden.hidden(trainable)), state)
        self._finite = FiniteCheck(fresh)
        saved = self._resume(fresh._replace(model=self._partition.join(trainable, arrays)))
        self.history, self.best = saved.history, saved.best
        self._feed = Feed(batches, path, saved.bookmark)
        self._earlier_seconds = self.history.seconds
        self._unread: list[Metrics] = []
        self._saved_step, self._best_is_saved, self._claimed = self.step, True, False

        trainable, arrays = self._partition.split(saved.trained.model)
        with placement.context():
            step, self._frozen, self._key = copy(
                placement.replicate((np.int32(self.step), arrays, key))
            )
            trained = copy(placement.put(saved.trained._replace(model=trainable)))
            self._carry = Carry.of(step, trained)
            if self.best:
                parts = placement.replicate(self._partition.split(self.best.model))
                self.best = self.best._replace(model=self._partition.join(*parts))

    @property
    def step(self) -> int:
        return len(self.history.loss) + len(self._unread)

    @property
    def trained(self) -> Trained:
        """The model here has its frozen leaves too. The next step overwrites these arrays."""
        trained = self._carry.trained
        return trained._replace(model=self._partition.join(trained.model, self._frozen))

    def advance(self, count: int) -> None:
        """Queue `count` steps, and read the metrics of those before."""
        for _ in range(count):
            batch = self._feed(self.step)
            # Only now, so that the processes that a loader forks at its start inherit no lock.
            self._claim()
            with self.interrupts, self.placement.context():
                self._carry, metrics = self._train_step(
                    self._carry, self._frozen, self.placement.shard_batch(batch), self._key
                )
                self._unread.append(metrics)
        self._read_metrics(leave=count)

    def validate_and_save(self, validate: Validate | None, *, keep_best: bool) -> None:
        """Wait for the device, check the arrays, validate, and write the checkpoint."""
        self._check_finite()
        try:
            if self._file:
                self._feed.update_bookmark()
            if validate:
                self._validate(validate, keep_best)
        finally:  # A fault in validation should not cost the training.
            self._save()

    def save_after_error(self) -> bool:
        """Keep the finished steps. Returns False if the arrays are not those of one whole step."""
        # Other processes may be at other steps. A second interrupt may have split a step in two.
        if not self.placement.is_only_process or any(
            x.is_deleted() for x in jax.tree.leaves(self._carry)
        ):
            return False
        if int(self._carry.step) != self.step:
            return False
        self._check_finite()
        self._save()
        return True

    def close(self) -> None:
        if self._file:
            self._file.release()

    def is_out_of_time(self, seconds: float | None) -> bool:
        if seconds is None:
            return False
        return any(self.placement.all_gather(time.monotonic() - self._began >= seconds))

    def is_out_of_patience(self, patience: int | None, every: int) -> bool:
        if patience is None:
            return False
        waited = early_stopping.validations_since(self.history, self.best, every)
        return self.placement.all_gather(waited)[0] >= patience

    def _resume(self, fresh: Trained) -> Saved:
        file, saved = self._file, None
        if file:
            self.placement.in_first_process(file.check_unused)
            saved = self.placement.in_every_process(lambda: file.read(fresh))
            if (
                len(
                    set(found := self.placement.all_gather(len(saved.history.loss) if saved else 0))
                )
                > 1
            ):
                needed = f"all processes to see the same file at {file.path}"
                raise Unmet(needed, f"files that would resume from steps {found}")
        return saved or Saved(fresh, History())

    def _claim(self) -> None:
        if self._file and not self._claimed:
            self.placement.in_first_process(self._file.claim)
            self._claimed = True

    def _read_metrics(self, *, leave: int) -> None:
        for loss, aux in jax.device_get(self._unread[: len(self._unread) - leave]):
            if not math.isfinite(loss):
                raise self._diverged(f"The loss at step {len(self.history.loss)} is {loss}")
            with self.interrupts:
                self.history.record(loss, aux)
                del self._unread[0]

    def _check_finite(self) -> None:
        self._read_metrics(leave=0)
        with self.placement.context():
            if name := self._finite.first_diverged(self._carry.trained):
                raise self._diverged(f"{name[1:]} is not finite after step {self.step - 1}")

    def _validate(self, validate: Validate, keep_best: bool) -> None:
        with self.placement.context():
            # The caller may keep the model it validates, so later steps must not overwrite it.
            model = self._partition.join(copy(self._carry.trained.model), self._frozen)
        # validate may also change the containers that it is given.
        result = validate(self.placement.to_callers_mesh(jax.tree.map(lambda leaf: leaf, model)))
        metrics = _as_metrics(result)
        if keep_best:
            early_stopping.check_metrics(validate, result)
        with self.interrupts:
            for name, value in metrics.items():
                self.history.validation.setdefault(name, {})[self.step] = value
            # A best model in the checkpoint stays the best, even if this call has no patience.
            if metrics and (keep_best or self.best):
                first = next(iter(metrics))
                if early_stopping.is_better(self.history, first, self.step, self.best):
                    self.best, self._best_is_saved = Best(model, first, self.step), False

    def _save(self) -> None:
        file, placement = self._file, self.placement
        self.history.seconds = self._earlier_seconds + time.monotonic() - self._began
        if (
            file
            and placement.all_gather(self.step > self._saved_step or not self._best_is_saved)[0]
        ):
            self._claim()
            with placement.context():
                saved = Saved(
                    placement.replicate_state(self.trained),
                    self.history,
                    self.best,
                    self._feed.bookmark,
                )
            placement.in_first_process(lambda: file.write(saved))
            self._saved_step, self._best_is_saved = self.step, True

    def _diverged(self, what: str) -> FloatingPointError:
        kept = ""
        if self._file and self._saved_step:
            kept = f" {self._file.path} still holds the first {self._saved_step} steps."
        hint = (
            "Besides divergence, an id, label or length that is out of range gives NaN, "
            "and labels that a CRF forbids give inf."
        )
        return FloatingPointError(f"{what}.{kept} {hint}")


def _as_arrays(name: str, tree: PyTree) -> PyTree:
    """In the dtypes that a step gives them, so that it compiles once and a checkpoint matches."""

    def as_array(path: str, leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise Unmet("arrays and numbers as leaves", f"{leaf!r:.60} at {path}", TypeError)
        aval = jax.typeof(leaf)
        changes = aval.weak_type or getattr(leaf, "dtype", None) != aval.dtype
        return jnp.asarray(leaf, aval.dtype) if changes else leaf

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(as_array, paths.leaf_paths(tree, name), leaves))


def _as_metrics(result: PyTree) -> dict[str, float]:
    if result is None:
        return {}
    metrics = result if isinstance(result, Mapping) else {"validation": result}
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (TypeError, ValueError):
        needed = "validate to return a number or a dict of numbers"
        raise Unmet(needed, outline(result), TypeError) from None
