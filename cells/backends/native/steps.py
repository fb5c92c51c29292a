"""The pointwise part of a live step, as the JAX functions that the kernels vectorise."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array

from cells.activations import activate
from cells.backends.backward import step_pullback
from cells.backends.job import Job
from cells.backends.native.vectorise import Program
from cells.cell import Cell, Memory
from cells.masking import select
from cells.weights import State


def _forward(cell: Cell, memory: Memory, totals: list[Array], carries_state: Array) -> State:
    gates = map(activate, cell.gates, totals)
    memory, h = cell.update(select(carries_state, memory, cell.initial), *gates)
    return h, memory


def _backward(
    cell: Cell, memory: Memory, totals: list[Array], carries_state: Array, d_state: State
) -> tuple[Memory, list[Array]]:
    """The gradients of the old memory and of the totals."""
    gates = list(map(activate, cell.gates, totals))
    (_, d_memory), d_totals = step_pullback(cell, memory, gates, None, carries_state)(*d_state)
    return d_memory, d_totals


class Steps(NamedTuple):
    forward: Program
    backward: Program

    @classmethod
    def of(cls, job: Job) -> Self:
        """As under `jit`, the cell is traced once for each shape, and sees the values of then."""
        shape = job.steps * job.batch, job.width
        number, flag = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.float32, np.bool_))
        memory = jax.tree.map(lambda _: number, job.cell.initial)
        given = job.cell, memory, [number] * len(job.cell.gates), flag
        programs = []
        for step, arguments in (_forward, given), (_backward, (*given, (number, memory))):
            traced, results = jax.make_jaxpr(step, [0], return_shape=True)(*arguments)
            programs.append(Program(traced, jax.tree.structure(results)))
        return cls(*programs)
