"""Optimizers written as state programs, and gradients that cost only the rows they touch."""

from nnlib.optim.clipping import clip_by_global_norm
from nnlib.optim.gradients import value_and_grad
from nnlib.optim.optimizers import adagrad, adam, adamw, rmsprop, sgd
from nnlib.optim.transformations import from_program
from nnlib.optim.updates import apply_updates

__all__ = [
    "adagrad",
    "adam",
    "adamw",
    "apply_updates",
    "clip_by_global_norm",
    "from_program",
    "rmsprop",
    "sgd",
    "value_and_grad",
]
