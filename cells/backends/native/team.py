"""Sharing a kernel's loops among threads.

Every thread runs the whole kernel. At a shared loop each takes its own share, whose weights then
stay in its cache, and after that any share that no one has begun. So a thread waits only for work
that is under way, never for a thread that has no core, and no result depends on who did what.

Threads meet only at counters. Every change to one acquires and releases, and every look acquires,
so what a share wrote is visible to whoever sees it done, on a weakly ordered processor too.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

from llvmlite import ir

from cells.backends.native.language import (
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
    constant,
    each,
    emit,
    external,
    routine,
    span,
    when,
    where,
    while_,
)
from cells.backends.native.system import GIVE_UP_THE_CORE, PAUSE, Call
from cells.backends.native.views import View

# Where the counters lie, in 64-bit words. Those that change often have cache lines of their own.
# DONE counts the finished shares of all loops. A share's claim is the goal of the last loop in
# which it was taken, and a loop's goal is what DONE reaches when it ends.
LINE = 16
THREADS, DONE, CLAIMS = 0, LINE, 2 * LINE
GOAL, COVERING = range(2)  # Each thread's own. COVERING is 1 while another thread seems absent.

# A look takes 20 to 50 ns.
LOOKS_BEFORE_COVERING = 64  # Reading the others' claims would cost each of them a cache miss.
LOOKS_BEFORE_SLEEPING = 4096
NO_SHARE = -1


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
    """Loops that all threads share, and that none leaves before all of its shares are done."""

    def __init__(self, counters: View, rank: Value) -> None:
        self._counters, self._rank = counters, rank
        self._own = _on_the_stack(counters, 2)
        self._own[GOAL] = self._own[COVERING] = constant(0)

    @classmethod
    def or_alone(cls, together: Value, counters: View, rank: Value) -> Self:
        """That team if `together`, and else a team of this thread alone."""
        alone = _on_the_stack(counters, counter_words(1))
        alone[THREADS], alone[DONE], alone[CLAIMS] = map(constant, (1, 0, 0))
        address = where(together, counters.address, alone.address)
        return cls(replace(counters, address=address), where(together, rank, 0))

    def shares(self, size: Int, multiple: int = 1) -> Iterator[slice]:
        """Slices that cover `0..size`, at most one a thread, and start at a `multiple`."""
        share = at_least(_parts(size, self._counters.item(THREADS) * multiple), 1) * multiple
        count, n = _parts(size, share), Variable(NO_SHARE)

        def takes_a_share() -> Value:
            n.value = _next_share(self._counters, self._own, self._rank, count, n.value)
            return n.value != NO_SHARE

        with while_(takes_a_share):
            yield slice(n.value * share, at_most(n.value * share + share, size))


@partial(routine, shared=True, returns=INT)
def _next_share(counters: View, own: View, rank: Value, count: Value, finished: Value) -> Value:
    """Claim one of a loop's `count` shares, after the one that this thread has just `finished`.

    If none is left, this waits until all are done, and returns NO_SHARE.
    """
    done, begins = counters[DONE], finished == NO_SHARE
    own[GOAL] = goal = own.item(GOAL) + where(begins, count, 0)

    def return_if_free(n: Value, covering: Value) -> None:
        claim = counters[CLAIMS + LINE * n]
        with when(_read(claim) < goal), when(_atomically("max", claim, goal) < goal):
            own[COVERING] = covering
            emit().ret(n.raw)

    with when(~begins):
        add_atomically(done, 1)
    with when(begins & (rank < count)):
        return_if_free(rank, own.item(COVERING))
    with when(own.item(COVERING) == 0):
        _look(done, goal, LOOKS_BEFORE_COVERING)
    with when(_read(done) < goal):
        for n in span(0, count):
            return_if_free(n, constant(1))
    with when(begins | (finished == rank)):
        own[COVERING] = constant(0)
    wait_for(done, goal)
    return constant(NO_SHARE)


def wait_for(counter: View, goal: Value) -> None:
    """A long wait means that the other thread has no core, and sleeping frees one for it."""
    _look(counter, goal, LOOKS_BEFORE_SLEEPING)
    with while_(lambda: _read(counter) < goal):
        _call(GIVE_UP_THE_CORE)


def _look(counter: View, goal: Value, times: int) -> None:
    looks = Variable(0)
    with while_(lambda: (_read(counter) < goal) & (looks.value < times)):
        _call(PAUSE)
        looks.value += 1


def _call(call: Call) -> None:
    external(call.name, VOID, *(constant(number, INT32) for number in call.arguments))


def _on_the_stack(like: View, words: Int) -> View:
    return replace(like, address=Value(allocate(ir.ArrayType(INT, words))))


def _parts(size: Int, part: Value) -> Value:
    return (size + part - 1) // part


def _atomically(operation: str, counter: View, operand: Int) -> Value:
    """Returns the value from before."""
    raw = as_value(operand).raw
    return Value(emit().atomic_rmw(operation, counter.address.raw, raw, "acq_rel"))


add_atomically = partial(_atomically, "add")


def _read(counter: View) -> Value:
    return Value(emit().load_atomic(counter.address.raw, "acquire", 8, typ=INT))
