"""One kernel for the whole sequence on any NVIDIA GPU since Ampere, and when it may be used."""

import jax
import jax.numpy as jnp

from cells.backends.ampere.passes import backward as backward
from cells.backends.ampere.passes import forward as forward
from cells.backends.ampere.sizes import MAX_WIDTH
from cells.backends.gpu.requirements import unmet_by_job, unmet_by_target
from cells.backends.gpu.requirements import why_not_auto as why_not_auto
from cells.backends.job import Job, Target

EXTRAS = "zoneout", "peephole", "parameters", "heads", "learn_initial_state"
# The settings of `jax.default_matmul_precision` that ask for no more than TF32.
TF32_OR_LESS = None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32"


def tune(job: Job, target: Target) -> None:
    """There is nothing to choose."""


def unsupported_reason(job: Job, target: Target) -> str | None:
    unmet = (
        _unmet_precision(job)
        or unmet_by_job(job, MAX_WIDTH, EXTRAS)
        or unmet_by_target(target, "an Ampere or later GPU", lambda capability: capability >= 8)
    )
    return unmet and f"the Ampere kernel {unmet}"


def _unmet_precision(job: Job) -> str | None:
    if job.x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"needs float32, bfloat16 or float16 input, not {job.x.dtype}"
    precision = jax.config.values["jax_default_matmul_precision"]
    if job.x.dtype == jnp.float32 and precision not in TF32_OR_LESS:
        return f"multiplies float32 as exactly as TF32, but the matmul precision is {precision!r}"
    return None
