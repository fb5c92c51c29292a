"""The recurrent matrix as the tensor cores take it.

They multiply float32 as float16, which has TF32's eleven bits in half of the registers. It lacks
the range, so each operand is first divided by a power of two: one for the whole matrix, and one
for each sequence at each step.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

ONE = 0x3F800000  # The bits of 1.0.
EXPONENT, EXPONENT_STEP = 0x7F800000, 1 << 23
TOP = 14  # Magnitudes are brought below 2 ** (TOP + 1), and float16 ends just short of 2 ** 16.


def scale_for(largest: Array) -> tuple[Array, Array]:
    """The power of two that such an operand is divided by, and its inverse."""
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & EXPONENT
    bits = jnp.maximum(exponent - TOP * EXPONENT_STEP, EXPONENT_STEP)
    scale, inverse = (lax.bitcast_convert_type(x, jnp.float32) for x in (bits, 2 * ONE - bits))
    return scale, inverse


class Matrix(NamedTuple):
    blocks: Float[Array, "results parts H H"]
    scale: Float[Array, " 1"] | None  # None in half precision, which is multiplied as it is.

    @classmethod
    def of(cls, blocks: Array, dtype: DTypeLike) -> Self:
        if dtype != jnp.float32:
            return cls(blocks.astype(dtype), None)
        scale, inverse = scale_for(jnp.abs(blocks).max())
        return cls((blocks * inverse).astype(jnp.float16), scale[None])
