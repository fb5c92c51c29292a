"""What both GPU kernels need. Each function returns what is lacking, or None."""

from collections.abc import Callable, Collection
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from cells import equations
from cells.backends.gpu.operations import BUILT_IN, rewritten
from cells.backends.job import Job, Target
from cells.backends.replay import step_backward
from cells.cell import BuiltInCell
from cells.jaxprs import all_equations
from cells.step import Conditions, Stages

OLDEST_JAX = 0, 11, 2


def unmet_by_job(job: Job, max_width: int, extras: Collection[str] = ()) -> str | None:
    """`extras` are those of a job's that the kernel runs."""
    if job.state[0].dtype != jnp.float32:
        return f"needs a float32 state, not {job.state[0].dtype}"
    if job.width > max_width:
        return f"needs a hidden size of at most {max_width}, not {job.width}"
    if lacking := [name for name in job.extras if name not in extras]:
        return f"has no {lacking[0]}"
    if not isinstance(job.cell, BuiltInCell) and (unknown := _operations(job) - BUILT_IN):
        return f"has no rule for the cell's {min(unknown)}"
    return None


def unmet_by_target(target: Target, gpu: str, fits: Callable[[float], bool]) -> str | None:
    """`fits` tells whether a compute capability is that of such a `gpu`."""
    if jax.__version_info__ < OLDEST_JAX:
        return f"needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"
    if target.platform != "cuda":
        return f"needs {gpu}, but this is compiled for {target.platform}"
    # One program may run on any of the devices.
    others = (d for d in target.devices if not fits(float(getattr(d, "compute_capability", 0))))
    return next((f"needs {gpu}, not {device.device_kind}" for device in others), None)


def why_not_auto(job: Job, target: Target, backward: bool) -> str | None:
    """A record shows that other steps are right, but holds no times for them.

    Each step compiles to a kernel of its own, which may spill registers or not fit at all.
    """
    if job.cell not in (equations.LSTM, equations.GRU) or job.extras:
        return "the GPU kernels are timed only for the plain LSTM and GRU"
    return None


def _operations(job: Job) -> set[str]:
    """Those of a step and of its backward pass, once they are rewritten."""
    go_back = partial(step_backward, job.step, Stages(), lambda _, d_gates: d_gates[0])

    def both_ways(vectors: PyTree, state: PyTree) -> PyTree:
        totals = [state[0]] * len(job.cell.gates)
        return rewritten(lambda: go_back(vectors, Conditions(), state, totals, state))

    with jax.enable_x64(False):
        vectors = jax.eval_shape(lambda job: job.vectors, job)
        traced = jax.make_jaxpr(both_ways)(vectors, job.state)
    return {equation.primitive.name for equation in all_equations(traced.jaxpr)}
