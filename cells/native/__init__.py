"""One kernel for the whole sequence on a CPU, generated from the cell, and when it may be used.

The kernel's modules import LLVM, which is slow, so they load only when it may run.
"""

import platform
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from cells import reference, xla
from cells.cell import Cell
from cells.derivatives import differentiable
from cells.job import Job, Result
from cells.native.stand_in import kernel_or
from cells.native.tuning import Tuning, tune
from cells.placement import is_spread
from cells.timeline import Timeline

UNITS_PER_STEP = 16  # With more units than this for each step of the batch, packing is not repaid.


def run(cell: Cell, time: Timeline, job: Job, tuning: Tuning | None = None) -> Result:
    from cells.native import passes, portable
    from cells.native.steps import Steps

    tuning, steps = tuning or tune(job, time), Steps.of(cell, job.state[0].shape)
    forward = partial(passes.forward, cell, steps.forward, time, tuning)
    backward = partial(passes.backward, cell, steps.backward, tuning)
    portable_forward = partial(portable.forward, cell, time, tuning.groups)
    return differentiable(
        partial(kernel_or, partial(xla.run, cell, time), lambda job: forward(job, save=False)[0]),
        partial(kernel_or, portable_forward, partial(forward, save=True)),
        partial(kernel_or, partial(portable.backward, cell, time), backward),
        twin=partial(reference.run, cell, time),
    )(job)


def obstacle(cell: Cell, x: Array, width: int, dtype: Any) -> str | None:
    """Why the kernel cannot run this at all, if it cannot. `dtype` is the state's."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not find_spec("llvmlite"):
        return "the CPU kernel needs llvmlite, and Linux on x86-64"
    if dtype != jnp.float32:
        return f"the CPU kernel computes in float32, not {dtype}"
    if x.size // x.shape[-1] >= 2**31:
        return "the CPU kernel needs fewer than 2³¹ steps in a batch"
    from cells.native.custom_call import refusal
    from cells.native.steps import Steps

    try:
        steps = Steps.of(cell, (1, width))
    except Exception as error:  # Such a cell can still serve for inference.
        return f"the CPU kernel needs the cell's backward pass, which raised {error!r}"
    if operation := steps.forward.unsupported or steps.backward.unsupported:
        return f"the CPU kernel cannot run the cell's use of {operation}"
    return refusal()


def doubt(x: Array, width: int) -> str | None:
    """Why "auto" should not take the kernel on a CPU where it could run."""
    if is_spread(x):
        return "the batch is sharded over devices"
    if UNITS_PER_STEP * (x.size // x.shape[-1]) < width:
        return "so few steps would not repay packing the weights"
    return None
