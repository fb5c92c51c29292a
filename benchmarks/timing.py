"""Timing in turns, so that a machine's drift falls on every contender alike."""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax


class Compiled(NamedTuple):
    run: Callable[[], object]
    compile_seconds: float
    scratch_bytes: int


def compiled(function, *args) -> Compiled:
    """Jit `function` for `args`. The compile time includes tracing and lowering."""
    jitted = jax.jit(function)
    start = time.perf_counter()
    executable = jitted.lower(*args).compile()
    seconds = time.perf_counter() - start
    scratch = executable.memory_analysis().temp_size_in_bytes
    return Compiled(lambda: jitted(*args), seconds, scratch)


def in_turns(
    contenders: dict[str, Callable],
    rounds=5,
    turn_seconds=0.04,
    warm_up=True,
    average=statistics.median,
) -> dict[str, float]:
    """Each contender's seconds a call: the median of its turns' medians, after a warm-up."""
    turns = {name: [] for name in contenders}
    for run in contenders.values() if warm_up else ():
        jax.block_until_ready(run())
    for _ in range(rounds):
        for name, run in contenders.items():
            calls = []
            while sum(calls) < turn_seconds:
                start = time.perf_counter()
                jax.block_until_ready(run())
                calls.append(time.perf_counter() - start)
            turns[name].append(average(calls))
            if "torch" in str(name).lower():
                time.sleep(0.025)  # Its threads spin for a while, and would slow the next turn.
    return {name: statistics.median(times) for name, times in turns.items()}


def run_chosen(doc, *jobs, header=()):
    """Run the jobs that the command line names, or else all. With a `header` they share a table."""
    by_name = {job.__name__: job for job in jobs}
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("jobs", nargs="*", help=f"some of: {', '.join(by_name)}")
    names = parser.parse_args().jobs or by_name
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"no such job: {', '.join(unknown)}")
    print_machine()
    if header:
        print_header(*header)
    for name in names:
        by_name[name]()
        print(end="" if header else "\n")


def print_machine():
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}, {os.cpu_count()} {platform.machine()} cores\n")


def print_header(*columns):
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    """One row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
