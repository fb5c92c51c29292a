"""Which back end runs a job on a target, and why.

A back end is a module with two functions, and knows nothing of JAX's transformations:

    forward(job, tuning, save) -> (outputs, state), Saved or None
    backward(job, tuning, outputs, saved, cotangents, wanted) -> gradients

`tune(job, target)` makes their `tuning`. A kernel also has `unsupported_reason(job, target)` and
`why_not_auto(job, target, backward)`. The first returns None if it can run, and the second if it
should. Even so, "auto" takes it only where CI runs it, or where a record says that it passed and
was faster.
"""

import math
import platform
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
from jaxtyping import Array

from cells.backends import ampere, hopper, native, parallel, records, reference, xla
from cells.backends.job import Gradients, Job, Result, Saved, Target, Wanted
from cells.checks import Unmet
from cells.quantized import dequantized

BACKENDS: dict[str, ModuleType] = {
    "reference": reference,
    "xla": xla,
    "parallel": parallel,
    "native": native,
    "ampere": ampere,
    "hopper": hopper,
}
KERNELS = {"cpu": ["native"], "cuda": ["ampere", "hopper"]}  # What "auto" considers on a platform.
RUN_BY_CI = {("native", "linux", "x86_64")}  # A kernel, a system and a processor's architecture.
CHECK = "`python -m nnlib.check`"


class Unsupported(ValueError):
    """A kernel was asked for by name, and cannot run the job."""

    def __str__(self) -> str:
        return "backend={!r} cannot run this: {}.".format(*self.args)


class Backend(NamedTuple):
    """A back end's name, and the reason that it was chosen."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Passes(NamedTuple):
    forward: Callable[[Job, bool], tuple[Result, Saved | None]]
    backward: Callable[[Job, Array, Saved | None, Result, Wanted], Gradients]


def passes(name: str, target: Target) -> Passes:
    """A back end's two passes, tuned for `target`."""
    module = BACKENDS[name]

    def forward(job: Job, save: bool) -> tuple[Result, Saved | None]:
        job = job if module is native else dequantized(job)  # No other multiplies integers.
        return module.forward(job, module.tune(job, target), save)

    return Passes(forward, lambda job, *rest: module.backward(job, module.tune(job, target), *rest))


def check_backend(requested: str) -> None:
    if requested not in ("auto", *BACKENDS):
        raise Unmet(f"backend to be one of {('auto', *BACKENDS)}", repr(requested))


def why_reference(requested: str, job: Job) -> str | None:
    """Why the job runs as a plain scan on every target, if it does. Tracing can tell this."""
    if requested == "reference":
        return "it was asked for"
    if job.cell.holds_tracer:
        what = "a cell that closes over a traced value"
        if requested == "auto":
            return f"{what} runs only as a plain scan"
        raise ValueError(f"backend={requested!r} cannot run {what}; use 'auto' or 'reference'.")
    if any(map(jax.export.is_symbolic_dim, job.x.shape)):
        return "the input's shape is symbolic"
    return "the input is empty" if 0 in job.x.shape else None


def choose(
    requested: str, job: Job, target: Target, *, per_example: bool = False, backward: bool = False
) -> Backend:
    """Resolve "auto" or a name, for a job that `why_reference` has let through.

    `per_example` says that `vmap` runs the job many times over with the same weights, and
    `backward` that this is for the backward pass.
    """
    if requested in ("reference", "xla"):
        return Backend(requested, "it was asked for")
    is_wanted = requested == "parallel" or (requested == "auto" and target.platform != "cpu")
    if is_wanted and not parallel.unsupported_reason(job, target):
        return Backend("parallel", "the cell is linear in its memory, so no step waits for another")
    if target.exported:
        return Backend("xla", "an exported program must run without nnlib, and on other devices")
    if requested != "auto":
        if reason := BACKENDS[requested].unsupported_reason(job, target):
            raise Unsupported(requested, reason)
        return Backend(requested, "it was asked for")
    if target.partitioned:
        return Backend("xla", "a kernel would gather what is sharded over devices")
    if per_example:
        return Backend("xla", "a kernel would copy the weights for each example")
    speedups, reasons = {}, []
    for name in KERNELS.get(target.platform, []):
        kernel = BACKENDS[name]
        verdict = (
            kernel.unsupported_reason(job, target)
            or kernel.why_not_auto(job, target, backward)
            or _proven_speedup(name, job, target)
        )
        if isinstance(verdict, str):
            reasons.append(verdict)
        else:
            speedups[name] = verdict
    if speedups:
        fastest = max(speedups, key=speedups.__getitem__)
        return Backend(fastest, f"it is the fastest here on {target.platform}")
    return Backend(
        "xla", "; ".join(dict.fromkeys(reasons)) or f"there is no kernel for {target.platform}"
    )


def cpu_kernel(function: str, target: Target) -> ModuleType | None:
    """The kernel of one of `native.FUNCTIONS`, where it is known to be right."""
    if target.platform != "cpu" or target.exported or target.partitioned:
        return None
    record = records.find("native", *records.device_models(target))
    if record and record.failure is not None:
        return None
    is_proven = _is_run_by_ci("native") or (record and function in record.compared)
    return native.kernel_of(function) if is_proven else None


def _is_run_by_ci(name: str) -> bool:
    return (name, sys.platform, platform.machine()) in RUN_BY_CI


def _proven_speedup(name: str, job: Job, target: Target) -> float | str:
    """The kernel's speed over `xla`'s, or why it is not known to be right and faster."""
    speedups = []
    for model in records.device_models(target):
        record = records.find(name, model)
        if record and record.failure is not None:
            return f"{name} failed {CHECK} on {model}: {record.failure}"
        if _is_run_by_ci(name):
            return math.inf
        if record is None:
            return f"{name} is untried on {model} with these versions of nnlib and JAX; run {CHECK}"
        if missing := [each for each in records.features(job) if each not in record.compared]:
            return f"{CHECK} did not try {name} with {missing[0]}"
        speedups.append(record.speedup(job))
        if speedups[-1] <= 1:
            return f"{CHECK} did not find {name} faster on {model} at such a dtype and shape"
    return min(speedups) if speedups else f"{name} needs to know the model of the device"
