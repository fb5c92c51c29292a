"""The gates' activations. Each is a scaled tanh, so that one tanh can serve several gates."""

import jax.numpy as jnp
from jaxtyping import Array

ACTIVATIONS = ("sigmoid", "tanh", None)

# sigmoid(x) = (tanh(x / 2) + 1) / 2
TANH_SCALE: dict[str | None, float] = {"sigmoid": 0.5, "tanh": 1.0}


def from_tanh(name: str | None, squashed: Array) -> Array:
    """The gate, given `tanh(TANH_SCALE[name] * x)`, or `x` itself if it has no activation."""
    return 0.5 * squashed + 0.5 if name == "sigmoid" else squashed


def activate(name: str | None, x: Array) -> Array:
    if name is None:
        return x
    return from_tanh(name, jnp.tanh(x if name == "tanh" else TANH_SCALE[name] * x))


def activate_backward(name: str | None, gate: Array, d_gate: Array) -> Array:
    """The gradient before the activation, from the activated `gate` and the gradient after."""
    if name is None:
        return d_gate
    return d_gate * (gate * (1 - gate) if name == "sigmoid" else 1 - gate * gate)
