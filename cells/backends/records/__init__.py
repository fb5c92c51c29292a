"""What `python -m nnlib.check` found, for one kernel, model of device and version of JAX.

A record is a JSON file in the user's cache folder. Those from the project's own hardware are files
of the same form in this folder.
"""

import json
import math
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple, Self

import jax

from cells import equations
from cells.backends.job import Job, Target
from cells.backends.records.source import source_digest

SHIPPED = Path(__file__).parent


class Timing(NamedTuple):
    """The seconds that one layer takes, forward and backward."""

    cell: str
    dtype: str
    steps: int
    batch: int
    width: int
    kernel_seconds: float
    xla_seconds: float

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.steps, self.batch, self.width

    @property
    def speedup(self) -> float:
        return self.xla_seconds / self.kernel_seconds


class Record(NamedTuple):
    kernel: str
    device: str
    jax: str
    source: str
    failure: str | None  # None if the kernel passed.
    compared: tuple[str, ...]  # The `features` of the cases that it ran.
    timings: tuple[Timing, ...]

    def speedup(self, job: Job) -> float:
        """Over `xla`, in the job's dtype, for the worst cell at the nearest shape; 0 if untimed."""
        sizes = [math.log(size) for size in (job.steps, job.batch, job.width)]
        by_distance = [
            (math.dist(sizes, [*map(math.log, timing.shape)]), timing.speedup)
            for timing in self.timings
            if timing.dtype == job.x.dtype.name
        ]
        return min(by_distance, default=(0, 0))[1]

    def to_json(self) -> str:
        timings = [timing._asdict() for timing in self.timings]
        return json.dumps(self._asdict() | {"timings": timings}, indent=1) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged."""
        try:
            fields = json.loads(path.read_bytes())
            timings = tuple(Timing(**timing) for timing in fields["timings"])
            record = cls(**fields | {"compared": tuple(fields["compared"]), "timings": timings})
            numbers = [n for t in record.timings for n in (*t.shape, t.kernel_seconds, t.speedup)]
            return record if all(0 < number < math.inf for number in numbers) else None
        except (OSError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
            return None


def features(job: Job) -> list[str]:
    """The kinds of thing that a kernel must have been compared on, to be trusted with this job."""
    cell = (
        "lstm" if job.cell == equations.LSTM else "gru" if job.cell == equations.GRU else "custom"
    )
    return [f"{cell} cells", *job.extras, *["recurrent_dropout"] * (job.h_scale is not None)]


def find(kernel: str, device: str) -> Record | None:
    """The record for this JAX and this source of the kernel. The user's own comes first."""
    for folder in user_folder(), SHIPPED:
        record = Record.read(folder / file_name(kernel, device))
        if record and record[:4] == identity(kernel, device):
            return record
    return None


def identity(kernel: str, device: str) -> tuple[str, str, str, str]:
    """A record's first four fields, which must all match for it to count."""
    return kernel, device, jax.__version__, source_digest(f"cells.backends.{kernel}")


def user_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NNLIB_CACHE") or Path(cache, "nnlib"))


def file_name(kernel: str, device: str) -> str:
    return re.sub(r"[^\w.]+", "-", f"{kernel} {device} jax {jax.__version__}".lower()) + ".json"


def device_models(target: Target) -> list[str]:
    """Each kind of device that the program may run on."""
    if target.platform != "cpu":
        return sorted({device.device_kind for device in target.devices})
    try:
        from llvmlite import binding  # JAX calls every processor "cpu".
    except (ImportError, OSError):
        return [f"{platform.system()} {platform.machine()}"]
    return [f"{platform.system()} {platform.machine()} {binding.get_host_cpu_name()}"]
