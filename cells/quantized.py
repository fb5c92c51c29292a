"""Matrices of 8-bit integers, for inference."""

from dataclasses import dataclass, field
from typing import NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int8, PyTree

from cells.precision import wide_dtype

Tree = TypeVar("Tree")

LARGEST = 127
GROUP = 4  # Processors multiply and add four neighbouring bytes at once.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """The matrix whose entry `[4 * i + j, n]` is `values[i, n, j] * scale[n]`.

    >>> matrix = Quantized.of(jnp.array([[1.0, 0.0], [-0.25, 2.0]]))
    >>> print(matrix.dequantize().round(2))
    [[ 1.    0.  ]
     [-0.25  2.  ]]
    """

    values: Int8[Array, "rows/4 columns 4"]
    scale: Float[Array, " columns"]
    rows: int = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Float[Array, "rows columns"]) -> Self:
        """Each column's largest entry becomes ±127. A column that is not finite becomes NaN."""
        matrix = jnp.asarray(matrix, wide_dtype(matrix))
        poison = (0 * matrix).sum(-2, keepdims=True)
        scale = jnp.abs(matrix).max(-2, keepdims=True) / LARGEST + poison
        integers = jnp.where(scale > 0, jnp.round(matrix / jnp.where(scale > 0, scale, 1)), 0)
        return cls.of_integers(integers.astype(jnp.int8), scale.squeeze(-2))

    @classmethod
    def of_integers(cls, integers: Int8[Array, "rows columns"], scale: Array) -> Self:
        *leading, rows, columns = integers.shape
        padded = jnp.pad(integers, [(0, 0)] * len(leading) + [(0, -rows % GROUP), (0, 0)])
        return cls(padded.reshape(*leading, -1, GROUP, columns).mT, jnp.asarray(scale), rows)

    def dequantize(self) -> Float[Array, "rows columns"]:
        integers = lax.collapse(self.values.mT, -3, -1)[..., : self.rows, :]
        return integers.astype(self.dtype) * jnp.expand_dims(self.scale, -2)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scale.shape[:-1], self.rows, self.scale.shape[-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.rows * self.scale.size

    @property
    def dtype(self) -> np.dtype:
        """Of the numbers that it stands for."""
        return self.scale.dtype


def is_quantized(x: object) -> bool:
    return isinstance(x, Quantized)


def holds_quantized(tree: PyTree) -> bool:
    return any(map(is_quantized, jax.tree.leaves(tree, is_quantized)))


def dequantized(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda x: x.dequantize() if is_quantized(x) else x, tree, is_leaf=is_quantized
    )


@jax.custom_jvp
def for_inference(tree: Tree) -> Tree:
    """`tree`, through which a derivative is an error."""
    return tree


@for_inference.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise TypeError(
        "A quantized layer is for inference, and has no gradient. Train the model that you gave to "
        "nn.quantize, or put jax.lax.stop_gradient on this layer's input."
    )
