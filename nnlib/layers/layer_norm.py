"""Layer normalisation, with a learned gain and bias."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells.checks import Unmet, naming_errors
from cells.precision import wide_dtype
from nnlib.layers.layer import Layer, as_input, check_init, check_single, for_each_row, setting


class LayerNorm(Layer):
    """`gain * (x - mean) / sqrt(variance + eps) + bias` over the last axis (Ba et al., 2016).

    The result has the dtype of `x`, and is computed in float32 or wider.

    >>> print(LayerNorm.init(jax.random.key(0), 2)(jnp.array([1.0, 5.0])).round(3))
    [-1.  1.]
    """

    gain: Float[Array, " size"]
    bias: Float[Array, " size"]
    eps: float = setting(default=1e-5)

    @naming_errors
    def __post_init__(self) -> None:
        if not self.eps > 0:
            raise Unmet("eps above 0", self.eps)

    @classmethod
    @naming_errors
    def init(
        cls, key: PRNGKeyArray, size: int, *, eps: float = 1e-5, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """The gain is 1 and the bias 0. It takes a `key` only because every layer's `init` does."""
        check_init(dtype, size=size)
        return cls(gain=jnp.ones(size, dtype), bias=jnp.zeros(size, dtype), eps=eps)

    @naming_errors
    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """Normalise `[..., size]`."""
        check_single(self.gain, 1)
        return _normalise(self, as_input("x", x, self.gain.shape[0]))


@jax.jit
@jax.named_scope("LayerNorm")
def _normalise(layer: LayerNorm, x: Array) -> Array:
    y = standardise(x.astype(wide_dtype(x)), layer.eps)
    return (y * for_each_row(layer.gain, y) + for_each_row(layer.bias, y)).astype(x.dtype)


def standardise(x: Array, eps: float) -> Array:
    return unit_rms(x - x.mean(-1, keepdims=True), eps)


def unit_rms(x: Array, eps: float) -> Array:
    """`x` over the root of its mean square along the last axis."""
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)
