"""The compiled step of a run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PRNGKeyArray, PyTree

from cells.checks import Unmet, outline
from nnlib.optim import apply_updates, value_and_grad
from nnlib.training.forbidden import Forbidden
from nnlib.training.freezing import Partition
from nnlib.training.placement import Local, Trained
from nnlib.training.updating import Optimizer, update


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Carry:
    """What one step hands the next. It is flat, so that no layer is rebuilt between them.

    The step's number stays on the device, so that a step sends it only the batch.
    """

    step: Array
    leaves: list[Array]
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, step: Array, trained: Trained) -> Self:
        return cls(step, *jax.tree.flatten(trained))

    @property
    def trained(self) -> Trained:
        return jax.tree.unflatten(self.structure, self.leaves)


class Metrics(NamedTuple):
    """What a step measured."""

    loss: Array
    aux: dict[str, Array]


def make_step(
    loss: Callable,
    optimizer: Optimizer,
    partition: Partition,
    forbidden: Forbidden,
    placement: Local,
    *,
    has_aux: bool,
) -> Callable[[Carry, list[Array], PyTree, PRNGKeyArray], tuple[Carry, Metrics]]:
    """Compile `(carry, frozen arrays, batch, key) -> (carry, metrics)`, which works in place."""

    def train_step(
        carry: Carry, frozen: list[Array], batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Carry, Metrics]:
        model, optimizer_state, state = carry.trained
        batch = jax.tree.map(jnp.asarray, batch)  # As jit does, unless it is disabled.
        arguments = batch, jax.random.fold_in(key, carry.step), *(() if state is None else [state])

        def objective(model: PyTree) -> tuple[Array, tuple[PyTree, dict[str, Array]]]:
            return _unpack(loss(partition.join(model, frozen), *arguments), state, has_aux)

        def value_at(trial: PyTree) -> Array:
            return objective(forbidden.restored(trial, model))[0]

        (value, (new_state, aux)), gradient = value_and_grad(objective, has_aux=True)(model)
        updates, optimizer_state = update(
            optimizer, gradient, optimizer_state, forbidden.hidden(model), value, value_at
        )
        trained = placement.constrain(
            Trained(apply_updates(model, updates), optimizer_state, new_state)
        )
        return Carry.of(carry.step + 1, trained), Metrics(value, aux)

    return jax.jit(train_step, donate_argnums=0)


@jax.jit
def copy(tree: PyTree) -> PyTree:
    """Arrays with buffers of their own, which a step may overwrite."""
    return jax.tree.map(jnp.copy, tree)


def _unpack(
    result: PyTree, state: PyTree, has_aux: bool
) -> tuple[Array, tuple[PyTree, dict[str, Array]]]:
    """What the loss returned, checked, as `(number, (new state, metrics))`."""
    names = ["number", *["new state"] * (state is not None), *["dict of metrics"] * has_aux]
    parts = result if len(names) > 1 else (result,)
    if not (isinstance(parts, tuple) and len(parts) == len(names) and _is_scalar(parts[0])):
        form = f"({', '.join(names)})" if len(names) > 1 else "one number"
        hint = "" if has_aux or not isinstance(result, tuple) else " (or has_aux=True for metrics)"
        raise Unmet(f"loss to return {form}{hint}", outline(result), TypeError)
    new_state, aux = None if state is None else parts[1], parts[-1] if has_aux else {}
    if jax.tree.map(jnp.shape, new_state) != jax.tree.map(jnp.shape, state):
        needed = f"loss to return a state of the structure and shapes it got, {outline(state)}"
        raise Unmet(needed, outline(new_state))
    if not (isinstance(aux, Mapping) and all(map(_is_scalar, aux.values()))):
        raise Unmet("the loss's metrics to be a dict of numbers", outline(aux), TypeError)
    return jnp.asarray(parts[0]), (new_state, {str(k): jnp.asarray(v) for k, v in aux.items()})


def _is_scalar(value: object) -> bool:
    numbers = jax.Array, np.ndarray, np.generic, int, float
    return isinstance(value, numbers) and not jnp.ndim(value) and not jnp.iscomplexobj(value)
