"""One persistent kernel for the whole sequence on Hopper GPUs, and when it may be used."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from cells import equations
from cells.backends.hopper import comparison
from cells.backends.hopper.passes import backward as backward
from cells.backends.hopper.passes import forward as forward
from cells.backends.hopper.sizes import MAX_WIDTH, UNITS
from cells.backends.job import Job, Target
from cells.cell import Cell

OLDEST_JAX = 0, 11, 2
LOWERED_JAX_VERSIONS = ("0.11.2", "0.12.2")  # CI lowers the kernels on each of these.


def tune(job: Job, target: Target) -> None:
    """There is nothing to choose."""


def unsupported_reason(job: Job, target: Target) -> str | None:
    if job.x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the Hopper kernel needs bfloat16 or float16 input, not {job.x.dtype}"
    if job.state[0].dtype != jnp.float32:
        return f"the Hopper kernel needs a float32 state, not {job.state[0].dtype}"
    if job.width > MAX_WIDTH:
        return f"the Hopper kernel needs a hidden size of at most {MAX_WIDTH}, not {job.width}"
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
    if not set(target.devices) & set(jax.local_devices()):
        return "the Hopper kernel cannot be tried, since the GPU is not in this machine"
    if jax.__version__ not in LOWERED_JAX_VERSIONS:
        return f"the Hopper kernel is untested on JAX {jax.__version__}"
    if job.cell not in (equations.LSTM, equations.GRU):
        return "the Hopper kernel is proven only for the LSTM and the GRU"
    return _failed_comparison(job.cell, job.x.dtype, -(-job.width // UNITS) * UNITS)


@cache
def _failed_comparison(cell: Cell, dtype: np.dtype, width: int) -> str | None:
    try:
        # The caller is being traced; a new thread is not.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(comparison.compare_with_xla, cell, dtype, width).result()
    except Exception as error:
        reason = f"the Hopper kernel failed its comparison with xla ({error})"
        warnings.warn(f"Using the xla back end: {reason}.", RuntimeWarning, stacklevel=2)
        return reason
    return None
