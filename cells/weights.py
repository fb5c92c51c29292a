"""A cell's parameters, and the state that they imply."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cells.cell import Cell, Memory

State = tuple[Float[Array, "B P"], Memory]


class RecurrentWeights(NamedTuple):
    """One layer's parameters in one direction. Gates lie side by side, in the cell's order.

    The last three are None unless they are used. With a projection, `h` is P wide; else P is H.
    """

    input: Float[Array, "D inputs*H"]
    recurrent: Float[Array, "P recurrent*H"]
    bias: Float[Array, " gates*H"]
    peephole: Float[Array, "3 H"] | None = None
    projection: Float[Array, "H P"] | None = None
    gain: Float[Array, " gates*H"] | None = None


def weight_shapes(
    cell: Cell, input_size: int, width: int, h_size: int
) -> dict[str, tuple[int, ...]]:
    """The shape of each field of `RecurrentWeights`, when it is used."""
    return {
        "input": (input_size, len(cell.inputs) * width),
        "recurrent": (h_size, len(cell.recurrent) * width),
        "bias": (len(cell.gates) * width,),
        "peephole": (3, width),
        "projection": (width, h_size),
        "gain": (len(cell.gates) * width,),
    }


def initial_state(
    cell: Cell, weights: RecurrentWeights, leading: tuple[int, ...], dtype: DTypeLike
) -> State:
    """The `(h, memory)` that a sequence starts from, with the given leading axes."""
    h_size, width = weights.recurrent.shape[-2], weights.bias.shape[-1] // len(cell.gates)
    memory = jax.tree.map(lambda value: jnp.full((*leading, width), value, dtype), cell.initial)
    return jnp.zeros((*leading, h_size), dtype), memory
