"""Closing the gaps in sequences, along their second axis, and opening them again."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool


def to_front(x: Array, keep: Bool[Array, "B T"], filler: ArrayLike = 0) -> Array:
    """The kept steps in their order, and then `filler`."""

    def of_one(x: Array, keep: Array) -> Array:
        places = jnp.where(keep, _places(keep), keep.shape[0])
        return jnp.full_like(x, filler).at[places].set(x, mode="drop")

    return jax.vmap(of_one)(x, keep)


def from_front(x: Array, keep: Bool[Array, "B T"]) -> Array:
    """Undo `to_front`. The steps that were not kept hold anything."""
    return jax.vmap(lambda x, keep: x[_places(keep)])(x, keep)


def _places(keep: Array) -> Array:
    return jnp.cumsum(keep, dtype=jnp.int32) - 1
