"""The gates' activations."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

ACTIVATIONS = ("sigmoid", "tanh", None)

# sigmoid(x) = (tanh(x / 2) + 1) / 2. This form is faster on some devices, but it is exact only to
# 1e-7 absolutely. So it suits the built-in cells, and not one that may take a gate's logarithm.
TANH_SCALE: dict[str | None, float] = {"sigmoid": 0.5, "tanh": 1.0}


def activate(name: str | None, x: Array) -> Array:
    return x if name is None else lax.logistic(x) if name == "sigmoid" else jnp.tanh(x)


def activate_by_tanh(name: str | None, x: Array) -> Array:
    return (
        from_tanh(name, jnp.tanh(TANH_SCALE[name] * x)) if name == "sigmoid" else activate(name, x)
    )


def from_tanh(name: str | None, squashed: Array) -> Array:
    """The gate, given `tanh(TANH_SCALE[name] * x)`."""
    return 0.5 * squashed + 0.5 if name == "sigmoid" else squashed


def activate_backward(name: str | None, gate: Array, d_gate: Array) -> Array:
    """The gradient before the activation, from the activated `gate` and the gradient after."""
    if name is None:
        return d_gate
    return d_gate * (gate * (1 - gate) if name == "sigmoid" else 1 - gate * gate)
