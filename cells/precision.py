"""Which dtype each part of a recurrence uses."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def wide_dtype(*values: Any) -> Any:
    """The dtype of states, gates and sums: float32 or wider."""
    # JAX will not promote eight-bit floats, so narrow values are left out instead.
    return jnp.result_type(jnp.float32, *(x for x in values if jnp.result_type(x).itemsize >= 4))


def operand_dtype(x: Array) -> Any:
    """The dtype of a matrix product's operands. On a CPU, half precision only slows it down."""
    return wide_dtype(x) if jax.default_backend() == "cpu" else x.dtype


def product(subscripts: str, a: Array, b: Array, dtype: Any) -> Array:
    """An einsum of operands in `dtype`, summed and returned in float32 or wider."""
    return jnp.einsum(
        subscripts, a.astype(dtype), b.astype(dtype), preferred_element_type=wide_dtype(dtype)
    )


def matmul(x: Array, weight: Array, dtype: Any) -> Array:
    return product("...i,io->...o", x, weight, dtype)


def matmul_precision() -> str | None:
    """What `jax.default_matmul_precision` has set, for code that is traced after its block."""
    return jax.config.values["jax_default_matmul_precision"]
