"""Matrix products inside a kernel.

The right-hand matrix is read in panels, each `LANES` columns wide. Weights are packed once a call,
so that each panel is contiguous. XLA would pack them again at every step.
"""

from dataclasses import replace
from functools import cache, partial

from cells.backends.native import words
from cells.backends.native.host import LANES
from cells.backends.native.language import (
    BOOL,
    Value,
    Variable,
    as_value,
    at_least,
    at_most,
    constant,
    each,
    pieces,
    routine,
    span,
    when,
    where,
    while_,
)
from cells.backends.native.views import VECTOR, View, splat

STRIP_ROWS = 6  # A strip of the left matrix stays in the first-level cache,
BLOCK_DEPTH, BLOCK_COLUMNS = 256, 128  # and a block of the right one in the second.
PREFETCH_ROWS = 32


def as_panels(memory: View) -> View:
    """Room of shape [gates, columns, depth] as packed matrices [gates, depth, columns]."""
    gates, columns, depth = memory.shape
    return replace(memory, shape=(gates, depth, columns), strides=(memory.strides[0], LANES, depth))


@partial(routine, shared=True)
def pack(target: View, source: View) -> None:
    """Copy a matrix into panels. Spare lanes keep what they held."""
    for ks in pieces(0, source.shape[0], 8):
        for panel in pieces(0, source.shape[1], LANES):
            whole = panel.stop - panel.start == LANES
            with when(whole):
                for k in each(ks):
                    target[k, panel.start] = source.vector(k, panel.start)
            with when(~whole):
                fill_panel(target[ks, panel], source[ks, panel])


@partial(routine, shared=True)
def pack_transpose(target: View, source: View) -> None:
    for panel in pieces(0, source.shape[0], LANES):
        for ks in pieces(0, source.shape[1], 64):
            fill_panel(target[ks, panel], source[panel, ks].T)


def fill_panel(panel: View, source: View) -> None:
    lanes = replace(panel, strides=(LANES, 1))
    for lane in span(0, source.shape[1]):
        for k in span(0, source.shape[0]):
            lanes[k, lane] = source.item(k, lane)


def multiply(c: View, a: View, b: View, *, add: Value | bool, numbers: str = "float32") -> None:
    """`c = a @ b`, or with `add`, `c += a @ b`. `b` and `c` have room for whole panels.

    The entries of `a` and `b` are words, which hold such `numbers`.
    """
    rows = replace(general(c), strides=(as_value(c.strides[0]), 1))
    _multiply(numbers, rows, general(a), general(b), as_flag(add))


def general(x: View) -> View:
    """With no size or stride known in advance, one routine serves every product."""
    return View(x.address, tuple(map(as_value, x.shape)), tuple(map(as_value, x.strides)))


def as_flag(flag: Value | bool) -> Value:
    return flag if isinstance(flag, Value) else constant(flag, BOOL)


@partial(routine, shared=True)
def _multiply(numbers: str, c: View, a: View, b: View, add: Value) -> None:
    rows, depth = a.shape
    for columns in pieces(0, c.shape[1], BLOCK_COLUMNS):
        for first in span(0, at_least(as_value(depth), 1), BLOCK_DEPTH):
            ks = slice(first, at_most(first + BLOCK_DEPTH, depth))
            for strip in pieces(0, rows, STRIP_ROWS):
                operands = c[strip, columns], a[strip, ks], b[ks, columns], add | (first > 0)
                for count in range(STRIP_ROWS, 0, -1):
                    with when(strip.stop - strip.start == count):
                        _strip(numbers, count, *operands)


@routine
def _strip(numbers: str, rows: int, c: View, a: View, b: View, add: Value) -> None:
    """A sum waits for its own last multiply-add, so few rows take several panels at once."""
    column = Variable(0)
    for panels in {1: (4, 2, 1), 2: (2, 1)}.get(rows, (1,)):
        before_last_panel = as_value(c.shape[1]) - (panels - 1) * LANES
        with while_(lambda: column.value < before_last_panel):
            _tile(numbers, rows, panels, c[:, column.value :], a, b[:, column.value :], add)
            column.value += panels * LANES


def _tile(numbers: str, rows: int, panels: int, c: View, a: View, b: View, add: Value) -> None:
    """Sum in registers. Prefetches stay near memory in use: one of an unmapped page is slow."""
    places = [(row, panel * LANES) for row in range(rows) for panel in range(panels)]
    sums = {place: Variable(constant(0, VECTOR)) for place in places}
    ahead = where(as_value(b.strides[0]) == LANES, PREFETCH_ROWS, 0)
    with when(add):
        for place in places:
            c.prefetch(*place)
    for k in span(0, a.shape[1]):
        if rows > 2:  # Fewer rows have no loads to spare.
            b.prefetch(k + ahead)
        # Each operand is loaded where it is first used. Any sooner, and Arm's registers run out.
        factor, vector = cache(lambda row: splat(a.item(row, k))), cache(partial(b.vector, k))
        for (row, column), total in sums.items():
            total.value = words.multiply_add(numbers, total.value, factor(row), vector(column))
    with when(add):
        for place, total in sums.items():
            total.value = words.add(numbers, total.value, c.vector(*place))
    for place, total in sums.items():
        c[place] = total.value
