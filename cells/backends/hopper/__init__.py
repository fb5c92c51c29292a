"""One persistent kernel for the whole sequence on Hopper GPUs, and when it may be used."""

import jax
import jax.numpy as jnp

from cells import equations
from cells.backends.hopper.passes import backward as backward
from cells.backends.hopper.passes import forward as forward
from cells.backends.hopper.sizes import MAX_WIDTH
from cells.backends.job import Job, Target

OLDEST_JAX = 0, 11, 2


def tune(job: Job, target: Target) -> None:
    """There is nothing to choose."""


def unsupported_reason(job: Job, target: Target) -> str | None:
    if job.x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the Hopper kernel needs bfloat16 or float16 input, not {job.x.dtype}"
    if job.state[0].dtype != jnp.float32:
        return f"the Hopper kernel needs a float32 state, not {job.state[0].dtype}"
    if job.width > MAX_WIDTH:
        return f"the Hopper kernel needs a hidden size of at most {MAX_WIDTH}, not {job.width}"
    if job.extras:
        return f"the Hopper kernel has no {job.extras[0]}"
    if job.h_scale is not None:
        return "the Hopper kernel has no recurrent_dropout"
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        return f"the Hopper kernel needs JAX {oldest} or later, not {jax.__version__}"
    if target.platform != "cuda":
        return f"it needs a Hopper GPU, but this is compiled for {target.platform}"
    # One program may run on any of the devices.
    others = (d for d in target.devices if getattr(d, "compute_capability", None) != "9.0")
    return next((f"it needs a Hopper GPU, not {device.device_kind}" for device in others), None)


def why_not_auto(job: Job, target: Target) -> str | None:
    if job.cell not in (equations.LSTM, equations.GRU):
        return "another cell than the LSTM or the GRU may not compile in the Hopper kernel"
    return None
