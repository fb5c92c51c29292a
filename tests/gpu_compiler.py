"""Compiling for an NVIDIA GPU on a machine that has none, and reading the machine code.

Tests that use this have the marker `gpu_compile`, and `make test-gpu-compile` runs them.
"""

import os
import re
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from recurrent_oracle import OPTIMISED

# Compute capability, multiprocessors, and a block's shared memory in KiB.
GPUS = {
    "A100": (8, 0, 108, 163),
    "RTX 4090": (8, 9, 128, 99),
    "H100": (9, 0, 132, 227),
    "B200": (10, 0, 148, 227),
}
CUDA = Path(sysconfig.get_path("purelib"), "nvidia/cu13")


class Kernel(NamedTuple):
    """What the assembler made of one Pallas kernel."""

    registers: int
    spilled_bytes: int
    loop_cycles: int  # The issue cycles of one iteration of its longest loop.
    assembly: str
    ptx: str


class Program(NamedTuple):
    executable: jax.stages.Compiled
    kernels: list[Kernel]


def devices(gpu, count=1):
    major, minor, cores, shared = GPUS[gpu]
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = f"""
    gpu_device_info {{
      threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
      shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared * 1024}
      shared_memory_per_core: {shared * 1024 + 1024} core_count: {cores} fpus_per_core: 128
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      memory_bandwidth: 2000000000000 l2_cache_size: 41943040 clock_rate_ghz: 1.7
      device_memory_size: 80000000000
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
    }}
    platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }}
    device_description_str: "NVIDIA {gpu}"
    """
    described = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return described.devices


def compile_for(gpu, function, *arguments, precision=None):
    """Compile `function` for one of `GPUS`. Only the arguments' shapes and dtypes are read.

    Mosaic remembers the first GPU that it compiles for, so Pallas kernels need a process for each.
    """
    (device,) = devices(gpu)
    sharding = jax.sharding.make_single_device_sharding(device)
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    with compiling_on(device) as dumps, jax.default_matmul_precision(precision):
        executable = jax.jit(function).lower(*types).compile(OPTIMISED)
        reports = sorted(dumps.glob("*.ptxas"), key=lambda file: file.stat().st_mtime_ns)
        return Program(executable, list(map(_read_kernel, reports)))


@contextmanager
def compiling_on(device):
    """Yields the folder that gets the assembler's reports."""
    with tempfile.TemporaryDirectory() as dumps:
        settings = {
            "MOSAIC_GPU_DUMP_TO": dumps,
            "MOSAIC_GPU_CUDA_ROOT": str(CUDA),
            "PATH": f"{CUDA / 'bin'}:{os.environ['PATH']}",
        }
        # Mosaic takes the architecture from the default device.
        with mock.patch.dict(os.environ, settings), jax.default_device(device):
            yield Path(dumps)


def loop_launches(executable):
    """How many kernels one call launches from inside XLA's loops, whose trip counts are known."""
    text = executable.as_text()

    def in_loops(computation):
        total = 0
        for line in (line for line in computation.splitlines() if " while(" in line):
            name, trips = re.search(
                r'body=(%[\w.\-]+).*"known_trip_count":\{"n":"(\d+)"', line
            ).groups()
            body = text.split(f"\n{name} (")[1].split("\n}")[0]
            launches = len(re.findall(r" (?:fusion|custom-call|copy)\(", body))
            total += int(trips) * (launches + in_loops(body))
        return total

    return in_loops(text.split("\nENTRY ")[1])


def _read_kernel(report):
    registers, spilled = (
        int(re.search(rf"(\d+) {what}", report.read_text())[1])
        for what in ("registers", "bytes spill stores")
    )
    assembly = report.with_suffix(".sass_ctrl").read_text()
    return Kernel(
        registers, spilled, _loop_cycles(assembly), assembly, report.with_suffix(".ptx").read_text()
    )


def _loop_cycles(assembly):
    """The sum of the stall counts. It leaves out waits for memory and barriers, so is a floor."""
    cycles, labels, longest = 0, {}, 0
    # Retries of waits lie after the exit.
    for line in re.split(r"\*/\s+EXIT", assembly)[0].splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = cycles
        elif stall := re.match(r"\s*\S+:(\d\d)\s+/\*", line):
            cycles += int(stall[1])
            if (jump := re.search(r"BRA.*\((\.L_\w+)\)", line)) and jump[1] in labels:
                longest = max(longest, cycles - labels[jump[1]])
    return longest
