"""The checkpoint that `fit` writes. docs/checkpoints.md specifies its branches."""

import contextlib
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from nnlib.training import files
from nnlib.training.checkpoint import Checkpoint, encode
from nnlib.training.early_stopping import Best
from nnlib.training.feeding import Bookmark
from nnlib.training.history import History
from nnlib.training.placement import Trained


class Saved(NamedTuple):
    """All that a run needs to go on. Here the model has its frozen leaves too."""

    trained: Trained
    history: History
    best: Best | None = None
    bookmark: Bookmark | None = None


class RunFile:
    """The file of the run with this key and kind of optimizer. One run at a time may write it."""

    def __init__(self, path: Path, key: PRNGKeyArray, optimizer_kind: list[str]) -> None:
        self.path, self._key, self._kind = path, key, optimizer_kind
        self._lock = contextlib.ExitStack()
        self._found = self._identity()

    def check_unused(self) -> None:
        if self.path.parent.is_dir():
            self._acquire()
            self.release()

    def claim(self) -> None:
        """Keep other runs out until `release`. None may have written since this one began."""
        if not self._acquire():
            message = f"fit cannot lock {self.path}, so it would not notice another run using it."
            warnings.warn(message, stacklevel=2)
        if self._identity() != self._found:
            raise RuntimeError(
                f"{self.path} was written by another run while fit was starting. "
                "Call fit again to resume from it, or give each run a checkpoint of its own."
            )

    def release(self) -> None:
        self._lock.close()

    def write(self, saved: Saved) -> None:
        trained, history, best, bookmark = saved
        tree = trained._asdict() | {"key": self._key, "step": len(history.loss)}
        tree |= {"optimizer_kind": self._kind, "history": _history_tree(history)}
        if best:
            tree |= {"best": best.model, "best_figure": best.metric, "best_step": best.step}
        if bookmark:
            tree["batches"] = bookmark._asdict()
        files.replace(self.path, encode(tree))

    def read(self, like: Trained) -> Saved | None:
        if not self.path.exists():
            return None
        file = Checkpoint(self.path)
        self._check_same_run(file)
        # A first step may widen the dtypes of the optimizer's state and the carried state.
        trained = Trained(
            file.restore(like.model, "/model"),
            file.restore(like.optimizer, "/optimizer", check_dtypes=False),
            file.restore(like.state, "/state", check_dtypes=False),
        )
        best = bookmark = None
        if file.has("/best"):
            model = file.restore(like.model, "/best")
            best = Best(model, file.rebuild("/best_figure"), file.rebuild("/best_step"))
        if file.has("/batches"):
            bookmark = Bookmark(**file.rebuild("/batches"))
        return Saved(trained, _history(file.rebuild("/history"), file.version), best, bookmark)

    def _check_same_run(self, file: Checkpoint) -> None:
        if not all(map(file.has, ["/key", "/step", "/history/loss", "/history/seconds"])):
            raise ValueError(
                f"{self.path} is not a run that fit can resume. To start from its weights, "
                "read them with nnlib.load and give fit another checkpoint path."
            )
        keys = file.rebuild("/key"), self._key
        saved, given = (np.asarray(jax.random.key_data(key)).tolist() for key in keys)
        if keys[0].dtype != keys[1].dtype or saved != given:
            raise ValueError(
                f"{self.path} holds a run with the key {saved}, but fit got "
                f"{given}. Pass the same key to resume that run "
                '(nnlib.load(path, under="key") reads it), or another path to start a new one.'
            )
        kind = file.rebuild("/optimizer_kind") if file.has("/optimizer_kind") else []
        if kind and self._kind and kind != self._kind:
            raise ValueError(
                f"{self.path} holds a run of the optimizer {' + '.join(kind)}, but fit got "
                f"{' + '.join(self._kind)}. To change it, read the weights with "
                'nnlib.load(path, model, under="model") and give fit another checkpoint path.'
            )

    def _acquire(self) -> bool:
        try:
            # Long enough to outwait another run that is only checking.
            return self._lock.enter_context(files.locked(self.path, "fit", timeout=0.1))
        except TimeoutError:
            raise RuntimeError(
                f"{self.path} is in use by another call of fit. "
                "Wait for it to end, or give each run a checkpoint of its own."
            ) from None

    def _identity(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def _history_tree(history: History) -> PyTree:
    validation = {
        name: {"steps": np.array(list(at), np.int64), "values": np.array(list(at.values()), float)}
        for name, at in history.validation.items()
    }
    return {
        "loss": np.array(history.loss, float),
        "aux": {name: np.array(values, float) for name, values in history.aux.items()},
        "validation": validation,
        "seconds": history.seconds,
    }


def _history(tree: PyTree, version: str) -> History:
    metrics = tree.get("validation", {})
    if version == "1":  # It had no strings, so it numbered the metrics and kept names as arrays.
        metrics = {metric["name"].tobytes().decode(): metric for metric in metrics.values()}
    validation = {
        name: dict(zip(metric["steps"].tolist(), metric["values"].tolist(), strict=True))
        for name, metric in metrics.items()
    }
    aux = {name: values.tolist() for name, values in tree.get("aux", {}).items()}
    return History(tree["loss"].tolist(), validation, tree["seconds"], aux)
