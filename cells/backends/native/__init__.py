"""One kernel for the whole sequence on a CPU, generated from the cell, and when it may be used.

XLA's loop takes 100 ns or more to dispatch each operation of a step, and runs a small product on
one core. The kernel's modules import LLVM, which is slow, so they load only when it may run.
"""

from types import ModuleType

import jax.numpy as jnp
from jaxtyping import Array

from cells.backends.job import Gradients, Job, Result, Saved, Target, Wanted
from cells.backends.native import requirements
from cells.backends.native.tuning import Tuning
from cells.backends.native.tuning import tune as tune
from cells.quantized import holds_quantized

UNITS_PER_STEP = 16  # With more units than this for each step of the batch, packing is not repaid.
SMALLEST_FOR_A_STEP = 96  # In units.
# These have kernels of their own.
FUNCTIONS = "linear_recurrence", "linear_cross_entropy", "quantized Linear"


def forward(job: Job, tuning: Tuning, save: bool) -> tuple[Result, Saved | None]:
    from cells.backends.native import passes

    return passes.forward(job, tuning, save)


def backward(
    job: Job, tuning: Tuning, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    from cells.backends.native import passes

    return passes.backward(job, tuning, outputs, saved, cotangents, wanted)


def unsupported_reason(job: Job, target: Target) -> str | None:
    if target.platform != "cpu":
        return f"the CPU kernel needs a CPU, but this is compiled for {target.platform}"
    if (dtype := job.state[0].dtype) != jnp.float32:
        return f"the CPU kernel computes in float32, not {dtype}"
    if job.steps * job.batch >= 2**31:
        return "the CPU kernel needs fewer than 2³¹ steps in a batch"
    if reason := requirements.unmet():
        return reason
    from cells.backends.native import custom_call
    from cells.backends.native.steps import Steps

    try:
        steps = Steps.of(job)
    except Exception as error:  # Such a cell can still serve for inference.
        return f"the CPU kernel needs the cell's backward pass, which raised {error!r}"
    if operation := steps.forward.unsupported or steps.backward.unsupported:
        return f"the CPU kernel cannot run the cell's use of {operation}"
    return custom_call.unsupported_reason(steps)


def why_not_auto(job: Job, target: Target, backward: bool) -> str | None:
    if holds_quantized(job):
        return None
    count = job.steps * job.batch
    if count <= 2 and job.width < SMALLEST_FOR_A_STEP:
        return "so little work would not repay starting the kernel"
    packs = backward or tune(job, target).numbers == "bfloat16"
    if packs and UNITS_PER_STEP * count < job.width:
        return "so few steps would not repay packing the weights"
    return None


def kernel_of(function: str) -> ModuleType | None:
    """The kernel of one of `FUNCTIONS`, if any kernel can run in this process."""
    if requirements.unmet():
        return None
    from cells.backends.native import (
        cross_entropy_kernel,
        custom_call,
        diagonal_kernel,
        quantized_kernel,
    )

    kernels = diagonal_kernel, cross_entropy_kernel, quantized_kernel
    return None if custom_call.why_xla_refuses() else kernels[FUNCTIONS.index(function)]
