"""Sharing a kernel's loops among threads.

Every thread runs the whole kernel. At a shared loop each takes its own share, whose weights then
stay in its cache, and those of any threads that have not started. So a busy thread pool cannot
deadlock it, and no result depends on which thread took which share.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from llvmlite import ir

from cells.native.language import (
    INT,
    INT32,
    VOID,
    Int,
    Value,
    Variable,
    allocate,
    as_value,
    at_least,
    at_most,
    each,
    emit,
    external,
    routine,
    when,
    where,
    while_,
)
from cells.native.views import View

# Where the counters lie, in 64-bit words. Those that change often have cache lines of their own.
LINE = 16
THREADS, JOINED, DONE, CLAIMS = 0, 1, LINE, 2 * LINE
PATIENCE = 1024  # How often to look before letting another program use the core.


def counter_words(threads: Int) -> Int:
    return CLAIMS + LINE * threads


class Solo:
    """Loops that one thread runs alone."""

    def shares(self, size: Int, multiple: int = 1) -> Iterator[slice]:
        yield slice(0, size)

    def each(self, count: Int) -> Iterator[Value]:
        for share in self.shares(count):
            yield from each(share)


class Team(Solo):
    """Loops that all threads share, and that none leaves before all of its shares are done.

    The caller has rank 0, and each helper takes its rank as it adds one to JOINED.
    """

    def __init__(self, counters: View, rank: Value) -> None:
        self._counters, self._rank, self._threads = counters, rank, counters.item(THREADS)
        self._shares_so_far = Variable(0)

    @classmethod
    def or_alone(cls, together: Value, counters: View, rank: Value) -> "Team":
        """That team if `together`, and else a team of this thread alone."""
        own = replace(counters, address=Value(allocate(ir.ArrayType(INT, counter_words(1)))))
        for place in THREADS, JOINED, DONE, CLAIMS:
            own[place] = as_value(int(place == THREADS))
        address = where(together, counters.address, own.address)
        return cls(replace(counters, address=address), where(together, rank, 0))

    def shares(self, size: Int, multiple: int = 1) -> Iterator[slice]:
        """Slices that cover `0..size`, at most one a thread, and start at a `multiple`."""
        share = at_least(_parts(size, self._threads * multiple), 1) * multiple
        count, n = _parts(size, share), Variable(self._rank)
        goal = self._shares_so_far.value = self._shares_so_far.value + count
        with while_(lambda: n.value < count):
            with when(_atomically("max", self._counters[CLAIMS + LINE * n.value], goal) < goal):
                yield slice(n.value * share, at_most(n.value * share + share, size))
                add_atomically(self._counters[DONE], 1)
            n.value = at_least(n.value, _read(self._counters[JOINED])) + 1
        wait_for(self._counters[DONE], goal)


def _parts(size: Int, part: Value) -> Value:
    return (size + part - 1) // part


def _atomically(operation: str, counter: View, operand: Int) -> Value:
    """Returns the value from before."""
    raw = as_value(operand).raw
    return Value(emit().atomic_rmw(operation, counter.address.raw, raw, "acq_rel"))


add_atomically = partial(_atomically, "add")


def _read(counter: View) -> Value:
    return Value(emit().load_atomic(counter.address.raw, "acquire", 8, typ=INT))


@routine
def wait_for(counter: View, goal: Value) -> None:
    looks = Variable(0)
    with while_(lambda: _read(counter) < goal):
        external("llvm.x86.sse2.pause", VOID)
        looks.value += 1
        with when(looks.value > PATIENCE):
            external("sched_yield", INT32)
