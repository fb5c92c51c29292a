"""The affine layer."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells.checks import naming_errors
from cells.precision import for_platform, matmul, operand_dtype
from cells.quantized import dequantized, for_inference, holds_quantized
from cells.transforms.sharding import is_partitioned
from nnlib.layers.layer import Initializer, Layer, as_input, check_init, check_single, draw, uniform


class Linear(Layer):
    """`x @ weight + bias`, in the dtype of `x`, summed in float32 or wider.

    >>> Linear.init(jax.random.key(0), 3, 2)
    Linear(weight=float32[3, 2], bias=float32[2]; 8 parameters)
    """

    weight: Float[Array, "input output"]
    bias: Float[Array, " output"] | None

    @classmethod
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        output_size: int,
        *,
        bias: bool = True,
        init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """By default, weight and bias are uniform within ±1/√input_size."""
        check_init(dtype, input_size=input_size, output_size=output_size)
        weight_key, bias_key = jax.random.split(key)
        default = uniform(input_size)
        return cls(
            weight=draw(init or default, weight_key, (input_size, output_size), dtype),
            bias=draw(bias_init or default, bias_key, (output_size,), dtype) if bias else None,
        )

    @naming_errors
    def __call__(self, x: Float[Array, "*batch input"]) -> Float[Array, "*batch output"]:
        check_single(self.weight, 2)
        return _affine(self, as_input("x", x, self.weight.shape[0]))


@jax.jit
@jax.named_scope("Linear")
def _affine(layer: Linear, x: Array) -> Array:
    def apply(platform: str, layer: Linear, x: Array) -> Array:
        # Unless it is held to two axes, XLA on a CPU builds the output's gradient three times over.
        as_rows = platform == "cpu" and not is_partitioned(x)
        rows = x.reshape(-1, x.shape[-1]) if as_rows else x
        total = matmul(rows, jnp.asarray(layer.weight), operand_dtype(x.dtype, platform))
        if layer.bias is not None:
            total += lax.broadcast_to_rank(jnp.asarray(layer.bias, total.dtype), total.ndim)
        total = total.astype(x.dtype)
        if as_rows:
            return lax.optimization_barrier(total).reshape(*x.shape[:-1], total.shape[-1])
        return total

    if holds_quantized(layer):
        layer, x = for_inference((dequantized(layer), x))
    return for_platform(apply, layer, x)
