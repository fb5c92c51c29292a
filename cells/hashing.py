"""Scrambling 32-bit integers, with operations that every kernel has."""

import numpy as np
from jax import lax
from jaxtyping import Array, Int32

MIXING_ROUNDS = (16, 0x7FEB352D), (15, 0x846CA68B)  # Wellons's "lowbias32".


def mix(x: Int32[Array, "..."]) -> Int32[Array, "..."]:
    """A permutation, whose high bits each depend on every bit of `x`."""
    for shift, factor in MIXING_ROUNDS:
        x = (x ^ lax.shift_right_logical(x, word(shift))) * word(factor)
    return x


def word(bits: int) -> np.int32:
    """The signed integer with these 32 bits."""
    return np.uint32(bits).view(np.int32)
