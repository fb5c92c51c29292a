"""Matrix products inside a kernel.

The right-hand matrix is read in panels, each `LANES` columns wide. Weights that are read often are
packed once a call, so that each panel is contiguous. XLA would pack them again at every step.
"""

from dataclasses import replace
from functools import cache, partial

from llvmlite import ir

from cells.backends.native import words
from cells.backends.native.host import LANES
from cells.backends.native.language import (
    BOOL,
    FLOAT,
    Value,
    Variable,
    allocate,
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
from cells.backends.native.views import (
    VECTOR,
    View,
    lanes_of,
    on_the_stack,
    splat,
    store_first_lanes,
)

# A strip of the left matrix stays in the first-level cache, and a block of the right one in the
# second. AVX-512 has registers for eight rows, and batches are often multiples of eight.
STRIP_ROWS = 8 if LANES == 32 else 6
BLOCK_DEPTH, BLOCK_COLUMNS = 256, 8 * LANES
SQUARE = LANES // 2  # The side of a square that is transposed in registers.
PREFETCH_ROWS = 32
# A sum waits for its own last multiply-add, so a strip of few rows takes several panels at once.
PANELS = {1: (8, 4, 2, 1), 2: (4, 2, 1)} if LANES == 32 else {1: (4, 2, 1), 2: (2, 1)}


def as_panels(memory: View) -> View:
    """Room of shape [gates, columns, depth] as packed matrices [gates, depth, columns]."""
    gates, columns, depth = memory.shape
    return replace(memory, shape=(gates, depth, columns), strides=(memory.strides[0], LANES, depth))


def pack(target: View, source: View) -> None:
    """Copy a matrix into panels. Its rows are contiguous."""
    _pack(general(target), general(source))


def pack_transpose(target: View, source: View) -> None:
    """`pack` of `source.T`. Spare lanes keep what they held."""
    _pack_transpose(general(target), general(source))


@partial(routine, shared=True)
def _pack(target: View, source: View) -> None:
    rows, width = replace(source, strides=(source.strides[0], 1)), as_value(source.shape[1])
    for ks in pieces(0, source.shape[0], 8):
        for column in span(0, width, LANES):
            for k in each(ks):
                target[k, column] = rows.vector(k, column, only=width - column)


@partial(routine, shared=True)
def _pack_transpose(target: View, source: View) -> None:
    for panel in pieces(0, source.shape[0], LANES):
        lanes = replace(target[:, panel], strides=(LANES, 1))
        rows = replace(source[panel], strides=(source.strides[0], 1))
        for ks in pieces(0, source.shape[1], SQUARE):
            for part in pieces(0, rows.shape[0], SQUARE):
                _transpose(lanes[ks, part], rows[part, ks])


def _transpose(target: View, source: View) -> None:
    """A whole square goes through registers: each round interleaves its two halves' rows."""
    is_whole = as_value(source.shape[0] * source.shape[1]) == SQUARE * SQUARE
    with when(is_whole):
        rows = [source.vector(n, of=ir.VectorType(FLOAT, SQUARE)) for n in range(SQUARE)]
        order = [n // 2 + n % 2 * SQUARE for n in range(2 * SQUARE)]
        for _ in range(SQUARE.bit_length() - 1):
            pairs = zip(rows[: SQUARE // 2], rows[SQUARE // 2 :], strict=True)
            rows = [lanes_of(*pair, order[n : n + SQUARE]) for pair in pairs for n in (0, SQUARE)]
        for n, row in enumerate(rows):
            target[n] = row
    with when(~is_whole):
        for lane in span(0, source.shape[0]):
            for k in span(0, source.shape[1]):
                target[k, lane] = source.item(lane, k)


def multiply(c: View, a: View, b: View, *, add: Value | bool, numbers: str = "float32") -> None:
    """`c = a @ b`, or with `add`, `c += a @ b`. `b` and `c` have room for whole panels.

    The entries of `a` and `b` are words, which hold such `numbers`.
    """
    rows = replace(general(c), strides=(as_value(c.strides[0]), 1))
    _multiply(numbers, rows, general(a), general(b), as_flag(add))


def multiply_exactly(c: View, a: View, b: View, *, add: Value, numbers: str = "float32") -> None:
    """`multiply`, for a `c` that has no room beyond its last column."""
    _multiply_exactly(numbers, general(c), general(a), general(b), add)


def sum_rows(c: View, b: View, *, add: Value) -> None:
    """Into the one row of `c`, as a product with ones."""
    ones = View(Value(allocate(FLOAT)), (1, b.shape[0]), (0, 0))
    ones[0, 0] = constant(1, FLOAT)
    multiply_exactly(c, ones, b, add=add)


@partial(routine, shared=True)
def _multiply_exactly(numbers: str, c: View, a: View, b: View, add: Value) -> None:
    whole = at_least(as_value(c.shape[1]), 0) // LANES * LANES  # A share may lie past the end.
    multiply(c[:, :whole], a, b, add=add, numbers=numbers)
    rest, spare = replace(c[:, whole:], strides=(c.strides[0], 1)), on_the_stack(STRIP_ROWS, LANES)
    width = as_value(rest.shape[1])
    for strip in pieces(0, where(whole < c.shape[1], c.shape[0], 0), STRIP_ROWS):
        products = spare[: strip.stop - strip.start]
        multiply(products, a[strip], b[:, whole:], add=False, numbers=numbers)
        for n in each(strip):
            total = rest.vector(n, only=where(add, width, 0)) + spare.vector(n - strip.start)
            store_first_lanes(width, [(rest[n], total)])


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
    column = Variable(0)
    for panels in PANELS.get(rows, (1,)):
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
