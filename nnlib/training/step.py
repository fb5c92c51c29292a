"""The compiled parts of a run."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from cells.checks import outline
from nnlib.optim import apply_updates, value_and_grad
from nnlib.pointwise import Scatter, dense
from nnlib.training.placement import Local
from nnlib.training.run_file import Trained


def make_step(loss: Callable, optimizer: Any, placement: Local) -> Callable:
    """Compile `(trained, step, recent, batch, key) -> (trained, step + 1, recent)`.

    `trained` is updated in place. The step's number and the `recent` losses, newest last, stay on
    the device, so that a step sends it only the batch and fetches nothing.
    """

    def objective(model: PyTree, batch: PyTree, key: PRNGKeyArray, state: PyTree) -> tuple:
        if state is None:
            return _scalar(loss(model, batch, key)), None
        result = loss(model, batch, key, state)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                "With state=, fit needs loss to return (number, new state), "
                f"but it returned {outline(result)}."
            )
        if jax.tree.map(jnp.shape, result[1]) != jax.tree.map(jnp.shape, state):
            raise ValueError(
                "fit needs loss to return a state of the structure and shapes that it got, "
                f"{outline(state)}, but it returned {outline(result[1])}."
            )
        return _scalar(result[0]), result[1]

    def train_step(
        trained: Trained, step: Array, recent: Array, batch: PyTree, key: Array
    ) -> tuple:
        model, moments, state = trained
        key = jax.random.fold_in(key, step)
        (value, state), gradient = value_and_grad(objective, has_aux=True)(model, batch, key, state)
        updates, moments = _update(optimizer, gradient, moments, model)
        trained = placement.constrain(Trained(apply_updates(model, updates), moments, state))
        return trained, step + 1, jnp.append(recent[1:], value.astype(recent.dtype))

    return jax.jit(train_step, donate_argnums=0)


def _update(optimizer: Any, gradient: PyTree, moments: PyTree, model: PyTree) -> tuple:
    """Some of optax cannot take a sparse gradient, and says so only by raising as it is traced."""
    if any(isinstance(leaf, Scatter) for leaf in jax.tree.leaves(gradient)):
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            return optimizer.update(gradient, moments, model)
    return optimizer.update(dense(gradient), moments, model)


@jax.jit
def copy(tree: PyTree) -> PyTree:
    """Arrays with buffers of their own, which a step may overwrite."""
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def count_faults(trained: Trained) -> Array:
    """Weights that are not finite, and NaNs elsewhere (infinity is a fair "best so far")."""

    def floats(tree: PyTree) -> list[Array]:
        return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]

    faults = [~jnp.isfinite(leaf) for leaf in floats(trained.model)]
    faults += [jnp.isnan(leaf) for leaf in floats((trained.optimizer, trained.state))]
    return jnp.asarray(sum(fault.sum() for fault in faults))


def _scalar(value: Any) -> Array:
    if not isinstance(value, jax.Array | float) or jnp.ndim(value):
        raise TypeError(f"fit needs loss to return one number, but it returned {outline(value)}.")
    return jnp.asarray(value)
