"""Sharing a kernel's loops among threads.

Every thread runs the whole kernel. At a shared loop it takes numbered tasks until none is left, and
then waits for those that others took. It never waits for a thread that has not started, so a busy
thread pool cannot deadlock it, and no result depends on which thread took which task.
"""

from collections.abc import Iterator
from functools import partial

from cells.native.language import (
    INT,
    INT32,
    VOID,
    Int,
    Value,
    Variable,
    as_value,
    at_least,
    at_most,
    emit,
    external,
    routine,
    span,
    when,
    while_,
)
from cells.native.views import View

TAKEN, DONE = 0, 16  # The counters' places, in words, on cache lines of their own.
COUNTER_WORDS = 32
PATIENCE = 1024  # How often to look before letting another program use the core.


class Solo:
    """Loops that one thread runs alone."""

    def each(self, count: Int) -> Iterator[Value]:
        return span(0, count)

    def shares(self, size: Int, multiple: int = 1) -> Iterator[slice]:
        yield slice(0, size)


class Team(Solo):
    """Loops that all threads share, and that none leaves before all of its tasks are done."""

    def __init__(self, counters: View, threads: Value) -> None:
        self._counters, self._threads = counters, threads
        self._task, self._end = Variable(add_atomically(counters[TAKEN], 1)), Variable(0)

    def each(self, count: Int) -> Iterator[Value]:
        first = self._end.value
        self._end.value = first + count
        with while_(lambda: self._task.value < self._end.value):
            yield self._task.value - first
            add_atomically(self._counters[DONE], 1)
            self._task.value = add_atomically(self._counters[TAKEN], 1)
        wait_for(self._counters[DONE], self._end.value)

    def shares(self, size: Int, multiple: int = 1) -> Iterator[slice]:
        """Slices that cover `0..size`, about one a thread, and start at multiples of `multiple`."""
        share = at_least(_parts(size, self._threads * multiple), 1) * multiple
        for n in self.each(_parts(size, share)):
            yield slice(n * share, at_most(n * share + share, size))


def _parts(size: Int, part: Value) -> Value:
    return (size + part - 1) // part


def add_atomically(counter: View, amount: int) -> Value:
    """Returns the value from before."""
    return Value(emit().atomic_rmw("add", counter.address.raw, as_value(amount).raw, "acq_rel"))


@routine
def wait_for(counter: View, goal: Value) -> None:
    looks = Variable(0)
    read = partial(emit().load_atomic, counter.address.raw, "acquire", 8, typ=INT)
    with while_(lambda: Value(read()) < goal):
        external("llvm.x86.sse2.pause", VOID)
        looks.value += 1
        with when(looks.value > PATIENCE):
            external("sched_yield", INT32)
