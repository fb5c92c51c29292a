"""The gates' activations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells.checks import Unmet


class Activation(NamedTuple):
    function: Callable[[Array], Array]
    backward: Callable[[Array, Array], Array]  # From the result and its gradient.


def _hard_sigmoid(slope: float) -> Activation:
    return Activation(
        lambda x: jnp.clip(slope * x + 0.5, 0, 1),
        lambda y, d: jnp.where((y > 0) & (y < 1), slope * d, 0),
    )


ACTIVATIONS: dict[str | None, Activation] = {
    "sigmoid": Activation(lax.logistic, lambda y, d: d * (y * (1 - y))),
    "tanh": Activation(lax.tanh, lambda y, d: d * (1 - y * y)),
    "relu": Activation(jax.nn.relu, lambda y, d: jnp.where(y > 0, d, 0)),
    "hard_sigmoid": _hard_sigmoid(1 / 6),  # As in JAX, PyTorch and Keras 3.
    "keras2_hard_sigmoid": _hard_sigmoid(0.2),  # Also ONNX's default.
    None: Activation(lambda x: x, lambda _, d: d),
}


def check_activation(setting: str, name: object) -> None:
    if name not in list(ACTIVATIONS):
        raise Unmet(f"{setting} in {list(ACTIVATIONS)}", repr(name))


def activate(name: str | None, x: Array) -> Array:
    return ACTIVATIONS[name].function(x)


def activate_by_tanh(name: str | None, x: Array) -> Array:
    """The same with sigmoid(x) = (tanh(x / 2) + 1) / 2, which is faster on some devices.

    It is exact only to 1e-7 absolutely, so it suits no cell that may take a gate's logarithm.
    """
    return 0.5 * jnp.tanh(0.5 * x) + 0.5 if name == "sigmoid" else activate(name, x)


def activate_backward(name: str | None, gate: Array, d_gate: Array) -> Array:
    """The gradient before the activation, from the activated `gate` and the gradient after."""
    return ACTIVATIONS[name].backward(gate, d_gate)
