"""Which back end runs a job, and why."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import lax
from jaxtyping import Array

from cells import equations, hopper, reference, xla
from cells.cell import Cell
from cells.job import Job, RecurrentWeights, Result
from cells.timeline import Timeline

BACKENDS = ("auto", "reference", "xla", "hopper")


class Backend(NamedTuple):
    """A back end's name, and the reason that it was chosen."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def choose(
    requested: str,
    cell: Cell,
    weights: RecurrentWeights,
    x: Array,
    *,
    zoneout: float,
    drops_state: bool,
) -> Backend:
    """Resolve "auto", or refuse a requested back end that cannot run this."""
    if requested not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, but got {requested!r}.")
    if requested == "reference":
        return Backend(requested, "it was asked for")
    if setting := _unsupported_setting(cell, weights, zoneout):
        if requested == "auto":
            return Backend("reference", f"{setting} runs only as a plain scan")
        raise ValueError(f"backend={requested!r} cannot run {setting}; use 'auto' or 'reference'.")
    if 0 in x.shape:
        return Backend("reference", "the input is empty")

    width = len(weights.recurrent)
    obstacle = hopper.obstacle(x.dtype, width, drops_state)
    if requested == "hopper" and obstacle:
        raise ValueError(f"backend='hopper' cannot run this: {obstacle}.")
    if requested != "auto":
        return Backend(requested, "it was asked for")
    if reason := hopper.missing_device() or obstacle or hopper.doubt(cell, x, width):
        return Backend("xla", reason)
    return Backend("hopper", "this is a Hopper GPU, and the kernel agreed with xla on it")


def runner(
    name: str, cell: Cell, time: Timeline, zoneout: float, *, chosen: bool
) -> Callable[[Job], Result]:
    """The function for back end `name`, which "auto" has `chosen` or the caller has asked for."""
    if name == "reference":
        return partial(reference.run, cell, time, zoneout=zoneout)
    portable, kernel = partial(xla.run, cell, time), partial(hopper.run, cell, time)
    if name == "xla":
        return portable
    # A machine with a GPU can still be told to run this on its CPU.
    return partial(lax.platform_dependent, cuda=kernel, default=portable) if chosen else kernel


def _unsupported_setting(cell: Cell, weights: RecurrentWeights, zoneout: float) -> str | None:
    used = {
        "zoneout": zoneout > 0,
        "layer_norm": weights.gain is not None,
        "projection": weights.projection is not None,
        "peephole": weights.peephole is not None,
        "reset_after=False": cell == equations.GRU_RESET_BEFORE,
    }
    return next((name for name, is_used in used.items() if is_used), None)
