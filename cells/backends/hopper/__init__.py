"""One persistent kernel for the whole sequence on Hopper GPUs, and when it may be used."""

import jax.numpy as jnp

from cells.backends.gpu.requirements import unmet_by_job, unmet_by_target
from cells.backends.gpu.requirements import why_not_auto as why_not_auto
from cells.backends.hopper.passes import backward as backward
from cells.backends.hopper.passes import forward as forward
from cells.backends.hopper.sizes import MAX_WIDTH
from cells.backends.job import Job, Target


def tune(job: Job, target: Target) -> None:
    """There is nothing to choose."""


def unsupported_reason(job: Job, target: Target) -> str | None:
    unmet = (
        _unmet_by_hopper_alone(job)
        or unmet_by_job(job, MAX_WIDTH)
        or unmet_by_target(target, "a Hopper GPU", lambda capability: capability == 9)
    )
    return unmet and f"the Hopper kernel {unmet}"


def _unmet_by_hopper_alone(job: Job) -> str | None:
    if job.x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"needs bfloat16 or float16 input, not {job.x.dtype}"
    return None if job.h_scale is None else "has no recurrent_dropout"
