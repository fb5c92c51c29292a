"""Weights of -inf, such as the transitions that a CRF forbids, which an optimizer must not see.

Weight decay, or a norm of the weights, would turn them into NaN, or spoil every other update.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


class Forbidden:
    """Touches only the leaves that start with such a weight, so a sparse step stays sparse."""

    def __init__(self, model: PyTree) -> None:
        self._is_in_leaf = jax.tree.map(bool, jax.device_get(_has_any(model)))

    def hidden(self, model: PyTree) -> PyTree:
        """With 0 in their place. An update leaves the real ones at -inf."""
        return self._choose(model, jax.tree.map(lambda _: 0, model), model)

    def restored(self, trial: PyTree, model: PyTree) -> PyTree:
        """A line search's `trial` weights, with -inf where `model` has it."""
        return self._choose(model, model, trial)

    def _choose(self, model: PyTree, there: PyTree, elsewhere: PyTree) -> PyTree:
        def choose(is_in_leaf: bool, weights: Array, there: Array, elsewhere: Array) -> Array:
            return jnp.where(weights == -jnp.inf, there, elsewhere) if is_in_leaf else elsewhere

        return jax.tree.map(choose, self._is_in_leaf, model, there, elsewhere)


@jax.jit
def _has_any(model: PyTree) -> PyTree:
    return jax.tree.map(lambda weights: (weights == -jnp.inf).any(), model)
