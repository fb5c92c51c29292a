"""The plain scan under ordinary autodiff: the oracle, and the source of every other derivative."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from cells.backends.job import Gradients, Job, Result, Saved, Target, Wanted
from cells.backends.products import PROJECTION, Product, multipliers
from cells.cell import Memory, by_gate
from cells.masking import Tree, select, zero_unless
from cells.precision import matmul, with_operand_dtype
from cells.quantized import dequantized
from cells.step import Conditions, Stages, early_bias
from cells.weights import State


class Activations(NamedTuple):
    """What each step computed. All are zero at dead steps."""

    h: Array
    memory: Memory
    gates: tuple[Array, ...]


def run(job: Job) -> Result:
    return _recording(lambda step: step.h.astype(job.x.dtype), job)


def inspect(job: Job) -> tuple[Activations, State]:
    return _recording(lambda step: step, job)


def tune(job: Job, target: Target) -> None:
    """There is nothing to choose."""


def forward(job: Job, tuning: None, save: bool) -> tuple[Result, None]:
    return run(job), None


def backward(
    job: Job, tuning: None, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    _, pull = jax.vjp(lambda arrays: run(job.with_differentiable(arrays)), job.differentiable)
    return pull(cotangents)[0]


def _recording(record: Callable[[Activations], PyTree], job: Job) -> tuple[PyTree, State]:
    """What `record` picks from each step, in the job's layout, and the last state."""
    running = dequantized(job).in_running_order()
    recorded, state = with_operand_dtype(partial(_scan, record), job.x.dtype, running)
    return zero_unless(job.live, jax.tree.map(job.time.from_running_order, recorded)), state


def _scan(
    record: Callable[[Activations], PyTree], dtype: np.dtype, job: Job
) -> tuple[PyTree, State]:
    cell, times, vectors = job.cell, multipliers(job, dtype), job.vectors
    bias = by_gate(range(len(cell.gates)), early_bias(job.weights)[None])

    def step(old: State, inputs: PyTree) -> tuple[State, PyTree]:
        xw, live, carries_state, seed = inputs
        stages = _Plain(times, by_gate(cell.inputs, xw), bias, (job.batch, job.width), live)
        conditions = Conditions(carries_state, job.h_scale, seed)
        new, gates = job.step.take(stages, _if_live(live, vectors), conditions, _if_live(live, old))
        return select(live, new, old), record(Activations(*new, tuple(gates)))

    xw = matmul(job.x, job.weights.input, dtype).astype(job.state[0].dtype)
    # Without `jit`, JAX refuses to scan nothing.
    with jax.disable_jit(False) if job.steps == 0 else nullcontext():
        state, recorded = lax.scan(
            step, job.state, (xw, job.live, job.carries_state, job.zoneout_seeds)
        )
    return recorded, state


def _if_live(live: Array | None, tree: Tree) -> Tree:
    """`tree`, with no gradient at dead steps. Zero times an infinite derivative is NaN."""
    return select(live, tree, lax.stop_gradient(tree))


@dataclass
class _Plain(Stages):
    times: Mapping[Product, Callable[[Array], Array]]
    from_input: Mapping[int, Array]
    bias: Mapping[int, Array]
    shape: tuple[int, int]
    live: Array | None

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        from_state = {} if rows is None else by_gate(gates, self._times(gates, rows))
        sums = (self.from_input.get(j, 0) + from_state.get(j, 0) + self.bias[j] for j in gates)
        return _if_live(self.live, [jnp.broadcast_to(total, self.shape) for total in sums])

    def project(self, rows: Array) -> Array:
        return _if_live(self.live, self._times(PROJECTION, rows))

    def _times(self, product: Product, rows: Array) -> Array:
        return self.times[product](zero_unless(self.live, rows))
