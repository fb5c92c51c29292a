"""The affine layer."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells.backends.choice import cpu_kernel
from cells.backends.job import Target
from cells.checks import naming_errors
from cells.precision import for_platform, matmul, operand_dtype, wide_dtype
from cells.quantized import dequantized, for_inference, holds_quantized
from cells.transforms.late_choice import for_target
from cells.transforms.sharding import is_partitioned, vary_together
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
        """From `[..., input]` to `[..., output]`."""
        check_single(self.weight, 2)
        return _affine(self, as_input("x", x, self.weight.shape[0]))


@jax.jit
@jax.named_scope("Linear")
def _affine(layer: Linear, x: Array) -> Array:
    if not holds_quantized(layer):
        return for_platform(_with_floats, layer, x)
    layer, x = for_inference((layer, x))
    is_float32 = wide_dtype(x, layer.weight.dtype) == jnp.float32 == layer.weight.dtype
    is_plain = not (is_partitioned(x) or jax.export.is_symbolic_dim(x.size) or x.size == 0)
    if not (is_float32 and is_plain):
        return for_platform(_with_floats, dequantized(layer), x)
    like = jax.ShapeDtypeStruct((*x.shape[:-1], layer.weight.shape[1]), x.dtype)
    return for_target(_with_integers, like, *vary_together((layer, x)))


def _with_floats(platform: str, layer: Linear, x: Array) -> Array:
    # Unless it is held to two axes, XLA on a CPU builds the output's gradient three times over.
    as_rows = platform == "cpu" and not is_partitioned(x)
    rows = x.reshape(-1, x.shape[-1]) if as_rows else x
    product = matmul(rows, jnp.asarray(layer.weight), operand_dtype(x.dtype, platform))
    total = _plus_bias(layer, product).astype(x.dtype)
    if as_rows:
        return lax.optimization_barrier(total).reshape(*x.shape[:-1], total.shape[-1])
    return total


def _with_integers(target: Target, layer: Linear, x: Array) -> Array:
    if (kernel := cpu_kernel("quantized Linear", target)) is None:
        return _with_floats(target.platform, dequantized(layer), x)
    product = kernel.run(x.reshape(-1, x.shape[-1]).astype(jnp.float32), layer.weight)
    return _plus_bias(layer, product).astype(x.dtype).reshape(*x.shape[:-1], -1)


def _plus_bias(layer: Linear, product: Array) -> Array:
    if layer.bias is None:
        return product
    return product + lax.broadcast_to_rank(jnp.asarray(layer.bias, product.dtype), product.ndim)
