"""What a back end is given, and what it returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cells.cell import Cell, Memory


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


State = tuple[Float[Array, "B P"], Memory]
Result = tuple[Float[Array, "T B P"], State]  # The outputs, and the last state.
Gradients = tuple[RecurrentWeights, Array, State]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Wanted:
    """Which of the costly gradients the caller has asked for."""

    weights: bool = True
    x: bool = True


class Job(NamedTuple):
    """One pass over a batch. A `Timeline` says whether T and B change places."""

    weights: RecurrentWeights
    x: Float[Array, "T B D"]
    state: State
    live: Bool[Array, "T B 1"] | None = None
    keep: Bool[Array, "T B 1"] | None = None  # False where the state restarts before the step.
    h_scale: Float[Array, "B P"] | None = None  # Recurrent dropout's factors.
    key: PRNGKeyArray | None = None  # Zoneout's. Each step folds in its `clock`.
    clock: Int[Array, "T 1 1"] | None = None

    def map_steps(self, function: Any) -> "Job":
        """Apply `function` to each array that has a time axis."""
        x, live, keep, clock = jax.tree.map(function, (self.x, self.live, self.keep, self.clock))
        return self._replace(x=x, live=live, keep=keep, clock=clock)

    def split(self) -> tuple[Gradients, tuple[Any, ...]]:
        """The fields that have gradients, and the rest; `Job(*a, *b)` joins them again."""
        return (self.weights, self.x, self.state), self[3:]

    def scaled(self, h: Array) -> Array:
        """`h` as the recurrent product sees it."""
        return h if self.h_scale is None else h * self.h_scale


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
    cell: Cell, weights: RecurrentWeights, leading: tuple[int, ...], dtype: Any
) -> State:
    """The `(h, memory)` that a sequence starts from, with the given leading axes."""
    h_size, width = weights.recurrent.shape[0], weights.bias.shape[0] // len(cell.gates)
    memory = jax.tree.map(lambda value: jnp.full((*leading, width), value, dtype), cell.initial)
    return jnp.zeros((*leading, h_size), dtype), memory
