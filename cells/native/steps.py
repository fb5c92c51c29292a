"""The pointwise part of a live step, as the JAX functions that the kernels vectorise."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from cells.activations import activate
from cells.backward import step_pullback
from cells.cell import Cell, Memory
from cells.job import State
from cells.masking import select
from cells.native.vectorise import Program


def _forward(cell: Cell, memory: Memory, totals: list[Array], keep: Array) -> tuple[State, Any]:
    """The new state, and what the backward pass needs."""
    memory, gates = select(keep, memory, cell.initial), list(map(activate, cell.gates, totals))
    new_memory, h = cell.update(memory, *gates)
    return (h, new_memory), (gates, memory)


def _backward(
    cell: Cell, memory: Memory, gates: list[Array], keep: Array, d_state: State
) -> tuple[Memory, list[Array]]:
    """The gradients of the old memory, and of the gates before their activations."""
    (_, d_memory), d_totals = step_pullback(cell, memory, gates, None, keep)(*d_state)
    return d_memory, d_totals


class Steps(NamedTuple):
    forward: Program
    backward: Program

    @classmethod
    def of(cls, cell: Cell, shape: tuple[int, ...]) -> "Steps":
        """Traced afresh each time, as `jit` would, in case the cell reads a value that changed."""
        memory = jax.tree.map(lambda _: np.float32, cell.initial)
        dtypes = memory, [np.float32] * len(cell.gates), np.bool_
        return cls(
            Program(partial(_forward, cell), shape, *dtypes),
            Program(partial(_backward, cell), shape, *dtypes, (np.float32, memory)),
        )
