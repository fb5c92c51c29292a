"""The best model so far, and when to stop waiting for a better one."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from cells.checks import Unmet
from nnlib.training.history import History


class Best(NamedTuple):
    """The model after `step` steps, when the validation metric of this name was at its lowest."""

    model: PyTree
    metric: str
    step: int


def check_metrics(validate: object, result: object) -> None:
    """`patience` watches the first metric, so there must be one, in the order that was written."""
    if result is None or (isinstance(result, Mapping) and not result):
        raise Unmet("validate to return a metric for patience= to watch", repr(result))
    if isinstance(validate, jax.stages.Wrapped) and type(result) is dict and len(result) > 1:
        raise Unmet(
            "the metric that patience= watches to come first, as in an OrderedDict",
            f"{list(result)}, which jax.jit has sorted",
        )


def is_better(history: History, metric: str, step: int, best: Best | None) -> bool:
    values = history.validation[metric]
    # The values of another metric say nothing about this one.
    lowest = values[best.step] if best and best.metric == metric else math.inf
    return -math.inf < values[step] < lowest


def validations_since(history: History, best: Best | None, every: int) -> int:
    """How many validations have followed the best one, at multiples of `every`.

    A pause validates too. Counting that would make a run in short slices give up early.
    """
    steps = history.validation[best.metric] if best else next(iter(history.validation.values()), {})
    return sum(step % every == 0 for step in steps if best is None or step > best.step)
