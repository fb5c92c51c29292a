"""The gates' activations."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

ACTIVATIONS = ("sigmoid", "tanh", None)


def activate(name: str | None, x: Array) -> Array:
    return x if name is None else lax.logistic(x) if name == "sigmoid" else jnp.tanh(x)


def activate_by_tanh(name: str | None, x: Array) -> Array:
    """The same with sigmoid(x) = (tanh(x / 2) + 1) / 2, which is faster on some devices.

    It is exact only to 1e-7 absolutely, so it suits no cell that may take a gate's logarithm.
    """
    return 0.5 * jnp.tanh(0.5 * x) + 0.5 if name == "sigmoid" else activate(name, x)


def activate_backward(name: str | None, gate: Array, d_gate: Array) -> Array:
    """The gradient before the activation, from the activated `gate` and the gradient after."""
    if name is None:
        return d_gate
    return d_gate * (gate * (1 - gate) if name == "sigmoid" else 1 - gate * gate)
