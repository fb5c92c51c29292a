"""Timing in turns, so that a machine's drift falls on every contender alike."""

import statistics
import timeit
from collections.abc import Callable

TURNS = 7
TURN_SECONDS = 0.03


def seconds_a_call(*contenders: Callable[[], object]) -> list[float]:
    """The median of each one's turns. A call must wait for its result."""
    calls = [1 + int(TURN_SECONDS / min(timeit.repeat(run, number=1))) for run in contenders]
    turns = [
        [timeit.timeit(run, number=n) / n for run, n in zip(contenders, calls, strict=True)]
        for _ in range(TURNS)
    ]
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]
