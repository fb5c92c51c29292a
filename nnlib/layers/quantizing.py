"""Turning a trained model's matrices into 8-bit integers."""

from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from cells.checks import Unmet, naming_errors
from cells.quantized import Quantized, is_quantized
from nnlib.layers.linear import Linear
from nnlib.layers.stack import Stack

Model = TypeVar("Model")


@naming_errors
def quantize(model: Model) -> Model:
    """The model with int8 matrices in its recurrent and linear layers, for inference.

    Each output has a scale of its own. Biases, embeddings and all else stay as they are.

    >>> quantize(nn.GRU.init(jax.random.key(0), 8, 4))
    GRU(8 → 4, layers=1, int8; 160 parameters)
    """
    if not any(map(_has_matrices, jax.tree.leaves(model, _has_matrices))):
        needed = "a model with a recurrent or a linear layer that has real matrices of its own"
        raise Unmet(needed, f"a {type(model).__name__} with none")
    return jax.tree.map(_quantize_layer, model, is_leaf=_has_matrices)


def _has_matrices(x: object) -> bool:
    return isinstance(x, Stack | Linear)


def _quantize_layer(layer: PyTree) -> PyTree:
    if isinstance(layer, Linear):
        return replace(layer, weight=_quantize_matrix(layer.weight))
    if not isinstance(layer, Stack):
        return layer
    names = "input", "recurrent", "projection"
    weights = [
        w._replace(**{n: _quantize_matrix(getattr(w, n)) for n in names}) for w in layer.weights
    ]
    return replace(layer, weights=tuple(weights))


def _quantize_matrix(matrix: PyTree) -> PyTree:
    if matrix is None or is_quantized(matrix):
        return matrix
    return jax.jit(Quantized.of)(jnp.asarray(matrix))
