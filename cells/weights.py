"""A cell's parameters, and the state that they imply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from cells.cell import Cell, Memory
from cells.checks import Unmet, as_floating, check_shape, describe
from cells.quantized import is_quantized

State = tuple[Float[Array, "B P"], Memory]


class RecurrentWeights(NamedTuple):
    """One layer's parameters in one direction. Gates lie side by side, in the cell's order.

    What is not used is None. D is the input's width, H the number of units, and P the width of `h`,
    which is H unless there is a projection.

    Attributes:
        input: `[D, gates * H]`, for the gates that read `x`.
        recurrent: `[P / heads, gates * H]`, for the gates that read `h`. A column reads only its
            own head's part of `h`.
        bias: `[gates * H]`.
        peephole: `[3, H]`, from an LSTM's `c` to its gates f, i and o.
        projection: `[H, P]`.
        gain: `[gates * H]`, for layer norm.
        parameters: A cell's own vectors `[H]`, by name.
        initial: A learned `(h, memory)`, or one vector that is both. A memory that starts at
            infinity has None.
    """

    input: Float[Array, "D inputs*H"]
    recurrent: Float[Array, "P/heads recurrent*H"] | Any
    bias: Float[Array, " gates*H"] | Any
    peephole: Float[Array, "3 H"] | None = None
    projection: Float[Array, "H P"] | None = None
    gain: Float[Array, " gates*H"] | None = None
    parameters: dict[str, Float[Array, " H"]] | None = None
    initial: PyTree = None


class Sizes(NamedTuple):
    input: int  # D
    width: int  # H
    h: int  # P
    heads: int = 1

    @classmethod
    def of(cls, cell: Cell, weights: RecurrentWeights) -> "Sizes":
        size, columns = weights.input.shape[-2:]
        width = columns // len(cell.inputs)
        h = width if weights.projection is None else weights.projection.shape[-1]
        rows = h if weights.recurrent is None else weights.recurrent.shape[-2]
        fits = rows and h and h % rows == 0 and width % (h // rows) == 0
        return cls(size, width, h, h // rows if fits else 1)


def weight_shapes(cell: Cell, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """The shape of each array of `RecurrentWeights`, when it is used."""
    return {
        "input": (sizes.input, len(cell.inputs) * sizes.width),
        "recurrent": (sizes.h // sizes.heads, len(cell.recurrent) * sizes.width),
        "bias": (len(cell.gates) * sizes.width,),
        "peephole": (3, sizes.width),
        "projection": (sizes.width, sizes.h),
        "gain": (len(cell.gates) * sizes.width,),
    }


def check_weights(cell: Cell, weights: RecurrentWeights, input_size: int) -> None:
    if weights.input.ndim != 2 or weights.input.shape[1] % len(cell.inputs):
        needed = f"weights.input of shape [{input_size}, {len(cell.inputs)} * H]"
        raise Unmet(needed, describe(weights.input))
    if (weights.recurrent is None) == bool(cell.recurrent):
        needed = "a matrix" if cell.recurrent else "None, since the cell has recurrent=()"
        raise Unmet(f"weights.recurrent to be {needed}", describe(weights.recurrent))
    if (given := sorted(weights.parameters or {})) != (names := sorted(dict(cell.parameters))):
        raise Unmet(f"weights.parameters named {names}", given)
    sizes = Sizes.of(cell, weights)._replace(input=input_size)
    for name, shape in weight_shapes(cell, sizes).items():
        if (array := getattr(weights, name)) is not None:
            check_shape(
                f"weights.{name}", array if is_quantized(array) else as_floating(name, array), shape
            )
    h, *memories = weights.initial if isinstance(weights.initial, tuple) else [weights.initial] * 2
    for name, tree, size in (
        ("initial", h, sizes.h),
        ("initial", memories, sizes.width),
        ("parameters", weights.parameters, sizes.width),
    ):
        for vector in jax.tree.leaves(tree):
            check_shape(f"weights.{name}", as_floating(name, vector), (size,))


def initial_state(
    cell: Cell, weights: RecurrentWeights, leading: tuple[int, ...], dtype: DTypeLike
) -> State:
    """The `(h, memory)` that a sequence starts from, with the given leading axes."""
    sizes, (h, memory) = Sizes.of(cell, weights), cell.initial_state
    if (learned := weights.initial) is not None:
        learned = tuple(learned) if isinstance(learned, tuple) else (learned, learned)
        h, memory = jax.tree.map(lambda fixed, v: fixed if v is None else v, (h, memory), learned)
    memory = jax.tree.map(lambda value: jnp.full((*leading, sizes.width), value, dtype), memory)
    return jnp.full((*leading, sizes.h), h, dtype), memory
