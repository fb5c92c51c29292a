"""The checkpoint that `fit` writes. docs/checkpoints.md specifies its branches."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from nnlib.training.checkpoint import Checkpoint, save
from nnlib.training.history import History


class Trained(NamedTuple):
    """All that a step changes."""

    model: PyTree
    optimizer: PyTree
    state: PyTree


def write_run(path: Path, trained: Trained, key: PRNGKeyArray, history: History) -> None:
    validation = [
        {
            "name": np.frombuffer(name.encode(), np.uint8),
            "steps": np.array(list(figures), np.int64),
            "values": np.array(list(figures.values()), np.float64),
        }
        for name, figures in history.validation.items()
    ]
    loss = np.array(history.loss, np.float64)
    record = {"loss": loss, "seconds": history.seconds, "validation": validation}
    save(path, {**trained._asdict(), "key": key, "step": len(loss), "history": record})


def read_run(path: Path, like: Trained, key: PRNGKeyArray) -> tuple[Trained, History]:
    file = Checkpoint(path)
    if not {"/key", "/step", "/history/loss", "/history/seconds"} <= file.saved.keys():
        raise ValueError(
            f"{path} is not a run that fit can resume. To start from its weights, "
            "read them with nnlib.load and give fit another checkpoint path."
        )
    began = file.saved["/key"].value()
    saved, given = (np.asarray(jax.random.key_data(each)).tolist() for each in (began, key))
    if began.dtype != key.dtype or saved != given:
        raise ValueError(
            f"{path} holds a run with the key {saved}, but fit got "
            f"{given}. Pass the same key to resume that run "
            '(nnlib.load(path, key, under="key") reads it), or another path to start a new one.'
        )
    # A first step may widen the dtypes of the optimizer's state and the carried state.
    trained = Trained(
        file.restore(like.model, "model"),
        file.restore(like.optimizer, "optimizer", check_dtypes=False),
        file.restore(like.state, "state", check_dtypes=False),
    )
    return trained, _history(file)


def _history(file: Checkpoint) -> History:
    def read(name: str) -> Any:
        return file.saved[f"/history/{name}"].value()

    history = History(read("loss").tolist(), seconds=read("seconds"))
    while f"/history/validation/{len(history.validation)}/name" in file.saved:
        branch = f"validation/{len(history.validation)}"
        figures = zip(
            read(f"{branch}/steps").tolist(), read(f"{branch}/values").tolist(), strict=True
        )
        history.validation[read(f"{branch}/name").tobytes().decode()] = dict(figures)
    return history
