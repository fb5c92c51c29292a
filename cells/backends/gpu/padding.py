"""Padding to the sizes that a kernel works in."""

import jax.numpy as jnp
from jaxtyping import Array


def pad_to_multiple(x: Array, axis: int, multiple: int, mode: str) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths, mode)
