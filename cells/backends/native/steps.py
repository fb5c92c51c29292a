"""A live step and its backward pass, traced into the programs that the kernels run."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, PyTree

from cells.backends.job import Job
from cells.backends.native.vectorise import Program, stage
from cells.backends.products import PROJECTION, Product
from cells.backends.replay import step_backward
from cells.step import Conditions, Stages, Step, Vectors
from cells.weights import State

# A program holds no sizes. These widths stand for H, and for a projection's P.
WIDE, NARROW = 3, 2


class Shared(NamedTuple):
    """The arguments of both programs, besides the state."""

    bias: list[Array]
    vectors: Vectors
    conditions: Conditions


class _Traced(Stages):
    def __init__(self, step: Step, bias: list[Array]) -> None:
        self._cell, self._bias, self._h_width = step.cell, bias, NARROW if step.projects else WIDE
        self.inputs: dict[int, Array] = {}
        self.made: dict[int, Array] = {}

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        for j in gates:
            terms = []
            if j in self._cell.inputs:
                terms = [self.inputs.setdefault(j, stage("input", WIDE))]
            if rows is not None:  # The product is added to the input's, where that lies.
                columns = (self._cell.recurrent.index(j),)
                terms = [stage("product", WIDE, rows, *terms, matrix="recurrent", gates=columns)]
            self.made[j] = sum(terms, self._bias[j])
        return [self.made[j] for j in gates]

    def project(self, rows: Array) -> Array:
        return stage("product", NARROW, rows, matrix="projection", gates=(0,))

    def transposed(self, product: Product, d_results: list[Array]) -> Array:
        if product == PROJECTION:
            return stage("transposed", WIDE, *d_results, matrix="projection", gates=(0,))
        columns = tuple(map(self._cell.recurrent.index, product))
        return stage("transposed", self._h_width, *d_results, matrix="recurrent", gates=columns)

    def mean(self, x: Array) -> Array:
        return stage("mean", 1, x)


def _forward(step: Step, _: object, state: State, shared: Shared) -> PyTree:
    """The new state, the output and what is saved. The inputs' products are kept for a chunk."""
    stages = _Traced(step, shared.bias)
    new, _ = step.take(stages, shared.vectors, shared.conditions, state)
    totals = [stages.made[j] for j in sorted(stages.made)]
    return (new, new[0], totals, state[1]), [stages.inputs[j] for j in step.cell.inputs]


def _backward(
    step: Step,
    _: object,
    d_state: State,
    d_output: Array,
    state: State,
    totals: list[Array],
    shared: Shared,
) -> PyTree:
    """The old state's gradient. What the weights' gradients are made of is kept for a chunk."""
    stages, d_new = _Traced(step, shared.bias), (d_state[0] + d_output, d_state[1])
    d = step_backward(step, stages, stages.transposed, *shared[1:], state, totals, d_new)
    return d.state, d._replace(state=None, projected=d.projected if step.projects else None)  # type: ignore[arg-type]


class Steps(NamedTuple):
    forward: Program
    backward: Program

    @classmethod
    def of(cls, job: Job) -> Self:
        """As under `jit`, the cell is traced once for each shape, and sees the values of then."""

        def probe(width: int, dtype: type = np.float32) -> PyTree:
            return jax.ShapeDtypeStruct((1, width), dtype)

        unit, h = probe(WIDE), probe(NARROW if job.step.projects else WIDE)
        state = h, jax.tree.map(lambda _: unit, job.cell.initial)
        vectors = jax.eval_shape(lambda job: job.vectors, job)
        vectors = jax.tree.map(lambda _: unit, vectors)._replace(initial=vectors.initial and state)
        seed = None if job.zoneout_seeds is None else probe(1, np.int32)
        totals = [unit] * len(job.cell.gates)
        shared = Shared(totals, vectors, Conditions(probe(1, np.bool_), h, seed))
        programs = []
        for function, given in (_forward, [state]), (_backward, [state, h, state, totals]):
            trace = jax.make_jaxpr(function, [0, 1], return_shape=True)
            traced, results = trace(job.step, (job.x.shape, job.width), *given, shared)
            programs.append(Program(traced, jax.tree.structure(results)))
        return cls(*programs)
