"""Try each kernel that fits this machine, and store the result for "auto" to go by.

The report is Markdown. The exit status is 1 if a kernel failed.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec

import jax
from tqdm import tqdm

from cells.backends import records
from cells.backends.choice import KERNELS
from cells.backends.records import Record
from nnlib.check.cases import Case, cases_for
from nnlib.check.child import ChildFailed, in_child
from nnlib.check.pytorch import time_pytorch
from nnlib.check.report import table
from nnlib.check.trial import Device, Outcome, find_devices, tolerance, try_kernel
from nnlib.training import files


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    try:
        files.check_writable(records.user_folder() / "record")
    except OSError as error:
        sys.exit(f"The result could not be stored ({error}). Set NNLIB_CACHE to another folder.")
    try:
        devices = list(in_child(find_devices, options.timeout))
    except ChildFailed as error:
        sys.exit(f"JAX could not list its devices: {error}.")

    passed = True
    for kernel in options.kernels:
        fitting = [device for device in devices if kernel in KERNELS[device.platform]]
        if not fitting:
            print(f"### {kernel}\n\nNot run: JAX finds no device for it.\n")
        for device in fitting:
            print(f"### {kernel} on {device.model}, JAX {jax.__version__}\n", flush=True)
            passed &= _check(kernel, device, options.timeout, options.pytorch)
    return 0 if passed else 1


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    known = [kernel for kernels in KERNELS.values() for kernel in kernels]
    parser = argparse.ArgumentParser("python -m nnlib.check", description=__doc__)
    parser.add_argument("kernels", nargs="*", default=known, help=f"some of: {', '.join(known)}")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each case (180)")
    parser.add_argument("--no-pytorch", dest="pytorch", action="store_false", help="do not time it")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.kernels if name not in known]:
        parser.error(f"there is no kernel {unknown[0]!r}; choose from {', '.join(known)}")
    if not 0 < options.timeout <= 86400:
        parser.error(f"--timeout must be above 0 and at most 86400, not {options.timeout:g}")
    return options


def _check(kernel: str, device: Device, timeout: float, with_pytorch: bool) -> bool:
    """Try the kernel, then store and print the result. False if it failed."""
    identity = records.identity(kernel, device.model)
    outcomes, failure = _run_cases(kernel, device, timeout)
    ran = {case: outcome for case, outcome in outcomes.items() if not outcome.unsupported_reason}
    if not ran and not failure:
        # The last case is of a dtype and size that every kernel takes.
        print(f"Not run: {outcomes.popitem()[1].unsupported_reason}.\n")
        return True

    timings = {case: outcome.timing for case, outcome in ran.items() if outcome.timing}
    compared = tuple(sorted({feature for case in ran for feature in case.features}))
    record = Record(*identity, failure, compared, tuple(timings.values()))
    path = records.user_folder() / records.file_name(kernel, device.model)
    files.replace(path, [record.to_json().encode()])
    print(f"Stored in {path}", file=sys.stderr)
    if failure:
        print(f'**Failed**: {failure}. `"auto"` will not take this kernel.\n')
        return False

    errors = {
        dtype: max(outcome.error for case, outcome in ran.items() if case.dtype == dtype)
        for dtype in dict.fromkeys(case.dtype for case in ran)
    }
    worst = ", ".join(f"{error:.1e} in {dtype}" for dtype, error in errors.items())
    print(f"**Passed** {len(ran)} cases. Largest relative error: {worst}.\n", flush=True)
    rival_seconds = _time_rival(device, list(timings), timeout) if with_pytorch else []
    rival = "cuDNN" if device.platform == "cuda" else "PyTorch"
    print(f"One layer, forward and backward:\n\n{table(record, rival, rival_seconds)}\n")
    return True


def _run_cases(
    kernel: str, device: Device, timeout: float
) -> tuple[dict[Case, Outcome], str | None]:
    """The outcomes up to the first failure, and that failure."""
    cases, outcomes = cases_for(device.platform), dict[Case, Outcome]()
    with closing(in_child(partial(try_kernel, kernel, device, cases), timeout)) as answers:
        for case in tqdm(cases, kernel, leave=False, disable=None):
            try:
                outcomes[case] = next(answers)
            except ChildFailed as error:
                return outcomes, f"{error}, at {case}"
            difference, limit = outcomes[case].error, tolerance(case, device.platform)
            if not difference <= limit:
                return outcomes, f"relative error {difference:.2g}, above {limit:g}, at {case}"
    return outcomes, None


def _time_rival(device: Device, cases: list[Case], timeout: float) -> list[float]:
    """In another child, since PyTorch's faults say nothing about a kernel."""
    if not find_spec("torch"):
        return []
    try:
        return list(in_child(partial(time_pytorch, device.platform, device.number, cases), timeout))
    except ChildFailed as error:
        print(f"PyTorch could not be timed: {error}.\n")
        return []
