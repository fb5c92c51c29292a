"""One persistent kernel for the whole sequence on Hopper GPUs, and when it may be used.

The kernel's modules import Pallas, which is slow, so they load only when it is about to run.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells import equations
from cells.cell import Cell
from cells.hopper.sizes import MAX_WIDTH, UNITS
from cells.job import Job, Result
from cells.placement import is_spread
from cells.timeline import Timeline

OLDEST_JAX = 0, 11, 2
LOWERED_JAX_VERSIONS = ("0.11.2", "0.12.2")  # CI lowers the kernels on each of these.


def run(cell: Cell, time: Timeline, job: Job) -> Result:
    from cells.hopper import passes

    return time.in_running_order(partial(passes.run, cell), job)


def obstacle(dtype: Any, width: int, drops_state: bool) -> str | None:
    """Why the kernel cannot run this at all, if it cannot."""
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the Hopper kernel needs bfloat16 or float16 input, not {dtype}"
    if width > MAX_WIDTH:
        return f"the Hopper kernel needs a hidden size of at most {MAX_WIDTH}, not {width}"
    if drops_state:
        return "the Hopper kernel has no recurrent_dropout"
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        return f"the Hopper kernel needs JAX {oldest} or later, not {jax.__version__}"
    return missing_device() if jax.default_backend() == "gpu" else None


def missing_device() -> str | None:
    device = jax.local_devices()[0]
    if getattr(device, "compute_capability", None) == "9.0":
        return None
    return f"the device is {device.device_kind}, not a Hopper GPU"


def doubt(cell: Cell, x: Array, width: int) -> str | None:
    """Why "auto" should not take the kernel on a Hopper GPU where it could run."""
    if jax.__version__ not in LOWERED_JAX_VERSIONS:
        return f"the Hopper kernel is untested on JAX {jax.__version__}"
    if cell not in (equations.LSTM, equations.GRU):
        return "the Hopper kernel is proven only for the LSTM and the GRU"
    if is_spread(x):
        return "the Hopper kernel would gather a batch that is sharded over devices"
    return _failed_comparison(cell, x.dtype, -(-width // UNITS) * UNITS)


@cache
def _failed_comparison(cell: Cell, dtype: Any, width: int) -> str | None:
    from cells.hopper.comparison import compare_with_xla

    try:
        # The caller is being traced; a new thread is not.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(compare_with_xla, run, cell, dtype, width).result()
    except Exception as error:
        reason = f"the Hopper kernel failed its comparison with xla ({error})"
        warnings.warn(f"Using the xla back end: {reason}.", RuntimeWarning, stacklevel=2)
        return reason
    return None
