"""All steps at once, for a cell whose gates read no `h` and whose memory is linear in the old one.

Such a step is `memory = a * memory + b`, where `a` and `b` follow from the input alone. A parallel
scan gives every memory, and the rest is one step on a batch that has a row for each of the steps.
Arrays here are `[B, T, ·]` in running order, or those rows.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Bool, PyTree

from cells.backends.backward import by_group, product_gradients
from cells.backends.job import Gradients, Job, Result, Saved, Target, Wanted
from cells.backends.replay import StepGradients, step_backward
from cells.cell import Cell, by_gate, join
from cells.jaxprs import interpret
from cells.linear.scans import Diagonal, before_each_step, states
from cells.masking import select, zero_unless
from cells.pointwise import PROBE
from cells.precision import matmul, operand_dtype
from cells.step import Conditions, Stages, early_bias
from cells.weights import State

# How a value depends on the old memory.
CONSTANT, LINEAR, OTHER = range(3)
KEEP_LINEARITY = {"add", "add_any", "sub", "neg", "copy"}


def unsupported_reason(job: Job, target: Target) -> str | None:
    cell = job.cell
    if cell.products or job.zoneout or job.step.projects:
        return "a step depends on the last one's h"
    if isinstance(cell.initial, tuple) or cell.backward is not None:
        return "a parallel scan needs one memory, and a derived backward pass"
    return "the new memory is not linear in the old one" if _dependence(cell) == OTHER else None


def tune(job: Job, target: Target) -> np.dtype:
    return operand_dtype(job.x.dtype, target.platform)


def forward(job: Job, dtype: np.dtype, save: bool) -> tuple[Result, Saved | None]:
    time, job = job.time, job.in_running_order()
    cell, (first_h, first) = job.cell, job.state
    from_input = by_gate(cell.inputs, matmul(job.x.swapaxes(0, 1), job.weights.input, dtype))
    bias = by_gate(range(len(cell.gates)), early_bias(job.weights)[None, None])
    zeros = jnp.zeros((job.batch, job.steps, job.width), first.dtype)
    totals = [zeros + from_input.get(j, zeros).astype(first.dtype) + bias[j] for j in bias]
    steps = _AllSteps(job, totals)

    b, a = steps.coefficients()
    memories = states("accelerator", Diagonal(a, first, steps.live, steps.carries_state), b)
    before = before_each_step(first, memories)
    h, is_last = steps.take(before)[0], steps.is_last_live()
    last_h = select(is_last.any(1), zero_unless(is_last, h).sum(1), first_h)
    outputs = time.from_running_order(zero_unless(steps.live, h).swapaxes(0, 1))
    saved = Saved(join(totals).swapaxes(0, 1), before.swapaxes(0, 1))
    return (outputs.astype(job.x.dtype), (last_h, memories[:, -1])), saved if save else None


def backward(
    job: Job, dtype: np.dtype, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    """The memory's gradient is a linear recurrence too, which runs the other way."""
    time, job, (d_outputs, (d_last_h, d_last)) = job.time, job.in_running_order(), cotangents
    steps = _AllSteps(job, jnp.split(saved.totals.swapaxes(0, 1), len(job.cell.gates), -1))
    before, is_last = saved.memories.swapaxes(0, 1), steps.is_last_live()
    d_h = time.to_running_order(d_outputs).swapaxes(0, 1).astype(d_last.dtype)
    d_h += zero_unless(is_last, d_last_h[:, None])

    through_h = steps.go_back(before, (d_h, jnp.zeros_like(d_h))).state[1]
    adjoint = Diagonal(steps.coefficients()[1], d_last, steps.live, steps.carries_state, True)
    d_before = states("accelerator", adjoint, through_h)
    d = steps.go_back(before, (d_h, before_each_step(d_last, d_before, reverse=True)))

    d_results = {group: each.swapaxes(0, 1) for group, each in by_group(job.cell, d.totals).items()}
    d_weights, d_x = product_gradients(job, outputs, d_results, dtype)
    d_weights = jax.tree.map(lambda rows: rows.sum(1), d.vectors).placed_in(d_weights)
    d_state = zero_unless(~is_last.any(1), d_last_h), d_before[:, 0]
    return d_weights, time.from_running_order(d_x), d_state


class _AllSteps:
    """Every step of a job that is in running order, given each gate's totals."""

    def __init__(self, job: Job, totals: list[Array]) -> None:
        flags = jax.tree.map(lambda x: x.swapaxes(0, 1), (job.live, job.carries_state))
        self.live, self.carries_state = flags
        self._job, self._like = job, totals[0]
        self._stages = _Given(_as_rows(totals))
        self._conditions = Conditions(_as_rows(self.carries_state))

    def take(self, memory: Array) -> State:
        job, old = self._job, (_as_rows(memory),) * 2  # Nothing reads the old `h`.
        return self._by_step(job.step.take(self._stages, job.vectors, self._conditions, old)[0])

    def coefficients(self) -> tuple[Array, Array]:
        """`b` and `a`: the new memory where the old one is zero, and its slope."""
        zeros, ones = jnp.zeros_like(self._like), jnp.ones_like(self._like)
        return jax.jvp(lambda memory: self.take(memory)[1], [zeros], [ones])

    def go_back(self, memory: Array, d_new: State) -> StepGradients:
        """The gradients of each step on its own, which are zero at dead steps."""
        job, old = self._job, (_as_rows(memory),) * 2
        given = job.vectors, self._conditions, old, self._stages.given, _as_rows(d_new)
        d = step_backward(job.step, Stages(), NotImplemented, *given)
        return zero_unless(self.live, self._by_step(d))

    def is_last_live(self) -> Bool[Array, "B T 1"]:
        t = lax.broadcasted_iota(jnp.int32, (*self._like.shape[:2], 1), 1)
        return t == select(self.live, t, -1).max(1, keepdims=True)

    def _by_step(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda rows: rows.reshape(self._like.shape), tree)


@dataclass(eq=False)
class _Given(Stages):
    """Stages whose totals are known already."""

    given: list[Array]

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        return [self.given[j] for j in gates]


def _as_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), tree)


def _dependence(cell: Cell) -> int:
    """How the new memory depends on the old one. What is not known to be linear is `OTHER`."""

    def apply(equation: JaxprEqn, given: list[int]) -> list[int]:
        name, most = equation.primitive.name, max(given, default=CONSTANT)
        is_linear = (
            name in KEEP_LINEARITY
            or (name == "mul" and min(given) == CONSTANT)
            or (name == "div" and given[1] == CONSTANT)
            or (name == "select_n" and given[0] == CONSTANT)
        )
        return [most if is_linear or most == CONSTANT else OTHER] * len(equation.outvars)

    named = dict.fromkeys(dict(cell.parameters), PROBE)
    traced = jax.make_jaxpr(cell.update)(PROBE, *[PROBE] * len(cell.gates), **named)
    inputs = [CONSTANT] * len(traced.consts) + [LINEAR] + [CONSTANT] * (len(traced.in_avals) - 1)
    return interpret(traced.jaxpr, inputs, lambda _: CONSTANT, apply, inlined=["jit"])[0]
