"""Timing in turns, so that a machine's drift falls on every contender alike."""

import statistics
import timeit
from collections.abc import Callable

TURNS = 7
TURN_SECONDS = 0.03


def seconds_a_call(*contenders: Callable[[], object]) -> list[float]:
    """The median of each one's turns, after one to warm up. A call must wait for its result."""
    _, *turns = ([_turn(run) for run in contenders] for _ in range(1 + TURNS))
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def _turn(run: Callable[[], object]) -> float:
    calls: list[float] = []
    while sum(calls) < TURN_SECONDS:
        calls.append(timeit.timeit(run, number=1))
    return statistics.median(calls)
