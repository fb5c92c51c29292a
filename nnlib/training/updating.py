"""Calling an optimizer with the arguments, and the kind of gradient, that it takes."""

import inspect
import traceback
from collections.abc import Callable
from typing import Protocol

import jax
from jaxtyping import Array, PyTree

from nnlib.pointwise import Scatter, dense


class Optimizer(Protocol):
    """From `nnlib.optim` or optax."""

    @property
    def init(self) -> Callable[[PyTree], PyTree]: ...
    @property
    def update(self) -> Callable[..., tuple[PyTree, PyTree]]: ...


def update(
    optimizer: Optimizer,
    gradient: PyTree,
    optimizer_state: PyTree,
    model: PyTree,
    value: Array,
    value_fn: Callable[[PyTree], Array],
) -> tuple[PyTree, PyTree]:
    """The updates and the new state. `value` is the loss, and `value_fn` computes it."""

    def call(gradient: PyTree) -> tuple[PyTree, PyTree]:
        extras = {"value": value, "grad": gradient, "value_fn": value_fn}  # By optax's names.
        wanted = {name: x for name, x in extras.items() if _takes(optimizer.update, name)}
        return optimizer.update(gradient, optimizer_state, model, **wanted)

    if any(isinstance(leaf, Scatter) for leaf in jax.tree.leaves(gradient)):
        try:
            return call(gradient)
        except (AttributeError, TypeError, ValueError) as error:
            if not _refuses_scatter(error):
                raise
    return call(dense(gradient))


def _takes(function: Callable, keyword: str) -> bool:
    """Whether it takes this beside the usual three arguments."""
    try:
        inspect.signature(function).bind_partial(None, None, None, **{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def _refuses_scatter(error: Exception) -> bool:
    """Much of optax cannot take a sparse gradient, and says so only by raising as it is traced.

    The error names the class, or the method by which JAX would have made an array of it. nn.optim
    takes sparse gradients, so an error from inside it has another cause.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(frame.f_globals.get("__name__", "").startswith("nnlib.optim.") for frame in frames):
        return False
    return Scatter.__name__ in str(error) or "__jax_array__" in str(error)
