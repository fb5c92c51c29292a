"""The shapes of the arrays that a kernel fills."""

import jax
import jax.numpy as jnp

from cells.backends.native.host import LANES
from cells.backends.native.views import FLOATS_A_LINE


def padded(size: int) -> int:
    """Up to a whole number of vectors."""
    return size + -size % LANES


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def spread_rows(*shape: int) -> jax.ShapeDtypeStruct:
    """Rows of an odd number of cache lines, so that a column spreads over all of a cache's sets."""
    return floats(*shape[:-1], shape[-1] | FLOATS_A_LINE)
