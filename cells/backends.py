"""Which back end runs a job, and why."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array

from cells import equations, hopper, native, reference, xla
from cells.cell import Cell
from cells.job import Job, RecurrentWeights, Result
from cells.timeline import Timeline

BACKENDS = ("auto", "reference", "xla", "native", "hopper")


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
    dtype: Any,
    zoneout: float,
    drops_state: bool,
) -> Backend:
    """Resolve "auto", or refuse a back end that cannot run this. `dtype` is the state's."""
    if requested not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, but got {requested!r}.")
    if requested == "reference":
        return Backend(requested, "it was asked for")
    if setting := _unsupported_setting(cell, weights, zoneout):
        if requested == "auto":
            return Backend("reference", f"{setting} runs only as a plain scan")
        raise ValueError(f"backend={requested!r} cannot run {setting}; use 'auto' or 'reference'.")
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return Backend("reference", "the input's shape is symbolic")
    if 0 in x.shape:
        return Backend("reference", "the input is empty")

    width = len(weights.recurrent)
    obstacles: dict[str, Callable[[], str | None]] = {
        "xla": lambda: None,
        "native": partial(native.obstacle, cell, x, width, dtype),
        "hopper": partial(hopper.obstacle, x.dtype, width, drops_state),
    }
    if requested != "auto":
        if obstacle := obstacles[requested]():
            raise ValueError(f"backend={requested!r} cannot run this: {obstacle}.")
        return Backend(requested, "it was asked for")
    if not (reason := hopper.missing_device()):
        reason = obstacles["hopper"]() or hopper.doubt(cell, x, width)
        kernel = Backend("hopper", "this is a Hopper GPU, and the kernel agreed with xla on it")
    elif jax.default_backend() == "cpu":
        reason = native.doubt(x, width) or obstacles["native"]()
        kernel = Backend("native", "the device is a CPU")
    return Backend("xla", reason) if reason else kernel


def runner(
    name: str, cell: Cell, time: Timeline, zoneout: float, *, chosen: bool
) -> Callable[[Job], Result]:
    """The function for back end `name`, which "auto" has `chosen` or the caller has asked for."""
    if name == "reference":
        return partial(reference.run, cell, time, zoneout=zoneout)
    if name == "native":
        return partial(native.run, cell, time)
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
        "a cell that closes over a traced value": cell.holds_tracer,
    }
    return next((name for name, is_used in used.items() if is_used), None)
