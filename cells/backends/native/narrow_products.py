"""Products whose operands are rounded to bfloat16, or to 8-bit integers.

The left operand comes as floats, and is turned into words on the stack, a block at a time.
"""

from dataclasses import replace
from functools import partial

from cells.backends.native import words
from cells.backends.native.elementary import intrinsic
from cells.backends.native.host import LANES
from cells.backends.native.language import (
    BYTE,
    Value,
    Variable,
    as_value,
    at_least,
    at_most,
    constant,
    emit,
    pieces,
    routine,
    span,
    where,
)
from cells.backends.native.products import (
    BLOCK_DEPTH,
    STRIP_ROWS,
    multiply,
    multiply_exactly,
    pack_transpose,
)
from cells.backends.native.views import (
    INTEGERS,
    VECTOR,
    View,
    largest_lane,
    on_the_stack,
    splat,
    sum_lanes,
    to_float,
)
from cells.quantized import GROUP, LARGEST

BLOCK_ROWS = LANES // STRIP_ROWS * STRIP_ROWS  # Whole strips, and at most one vector.
BYTES_DEEP, BYTES_WIDE = 4096, 512  # A block of int8 products. Its sums cannot overflow.
FINE_STEPS = 2 * LARGEST  # In one step of a coarse row.


def pack_pairs(target: View, source: View) -> None:
    """`pack`, into bfloat16 pairs of rows."""
    for ks in pieces(0, source.shape[0], 16):
        for panel in pieces(0, source.shape[1], LANES):
            _pair_rows(target[ks.start // 2 :, panel.start :], source[ks, panel])


def pack_transposed_pairs(target: View, source: View) -> None:
    block = on_the_stack(LANES, BLOCK_DEPTH)
    for panel in pieces(0, source.shape[0], LANES):
        for ks in pieces(0, source.shape[1], 128):
            paired = _pair_neighbours(block, source[panel, ks])
            pack_transpose(target[ks.start // 2 :, panel], paired)


@partial(routine, shared=True)
def multiply_packed_pairs(c: View, a: View, b: View, add: Value) -> None:
    """`b` holds pairs already, and the rows of `a` are contiguous."""
    block = on_the_stack(BLOCK_ROWS, BLOCK_DEPTH)
    for ks in pieces(0, a.shape[1], 2 * BLOCK_DEPTH):
        for rows in pieces(0, a.shape[0], BLOCK_ROWS):
            paired, adds = _pair_neighbours(block, a[rows, ks]), add | (ks.start > 0)
            multiply(c[rows], paired, b[ks.start // 2 :], add=adds, numbers="bfloat16")


@partial(routine, shared=True)
def multiply_outer_pairs(c: View, rows: View, d: View, add: Value) -> None:
    """`rows.T @ d`, both of floats. `c` needs no room for whole panels."""
    depth, width = 192, 128  # A block of `d` then takes under 100 kB of the stack.
    left, room = on_the_stack(depth, LANES), on_the_stack(width, depth)
    right = replace(room, shape=(depth, width), strides=(LANES, depth))
    for first in span(0, at_least(as_value(d.shape[0]), 1), 2 * depth):
        ks = slice(first, at_most(first + 2 * depth, d.shape[0]))
        pairs, adds = (ks.stop - first + 1) // 2, add | (first > 0)
        for columns in pieces(0, c.shape[1], width):
            pack_pairs(right, d[ks, columns])
            for part in pieces(0, c.shape[0], BLOCK_ROWS):
                _pair_rows(left, rows[ks, part])
                paired = left[:pairs, : part.stop - part.start].T
                multiply_exactly(c[part, columns], paired, right, add=adds, numbers="bfloat16")


@partial(routine, shared=True)
def multiply_bytes(c: View, a: View, b: View, scales: View, add: Value) -> None:
    """`b` holds groups of int8, and its columns' `scales`.

    Each row of `a` becomes two rows of bytes, a coarse and a fine one. With the first alone, one
    large feature would round all the others to zero.
    """
    block = on_the_stack(STRIP_ROWS, BYTES_DEEP // GROUP)
    sums, offsets = on_the_stack(STRIP_ROWS, BYTES_WIDE), on_the_stack(STRIP_ROWS, LANES)
    row_scales = on_the_stack(STRIP_ROWS // 2, LANES)

    def exact(n: Value, column: Value) -> Value:
        return to_float(sums.vector(n, column, of=INTEGERS) - offsets.vector(n, of=INTEGERS))

    for rows in pieces(0, a.shape[0], STRIP_ROWS // 2):
        count = rows.stop - rows.start
        for ks in pieces(0, a.shape[1], BYTES_DEEP):
            for n in span(0, count):
                row_scales[n] = _quantize_row(
                    block[2 * n :], offsets[2 * n :], a[rows.start + n, ks]
                )
            groups = block[: 2 * count, : (ks.stop - ks.start + (GROUP - 1)) // GROUP]
            for columns in pieces(0, c.shape[1], BYTES_WIDE):
                width, target = columns.stop - columns.start, c[rows, columns]
                weights = b[ks.start // GROUP :, columns]
                multiply(sums[: 2 * count, :width], groups, weights, add=False, numbers="int8")
                for n in span(0, count):
                    for column in span(0, width, LANES):
                        total = exact(2 * n, column) + exact(2 * n + 1, column) * (1 / FINE_STEPS)
                        scale = row_scales.vector(n) * scales.vector(columns.start + column)
                        old = where(splat(add | (ks.start > 0)), target.vector(n, column), 0)
                        target[n, column] = old + total * scale


def _quantize_row(targets: View, offsets: View, row: View) -> Value:
    """Write two rows, and what the weights' offset adds to the sums of each.

    Returns their scale, which is NaN unless all is finite.
    """
    largest, poison = (Variable(constant(0, VECTOR)) for _ in range(2))
    totals, size = [Variable(constant(0, INTEGERS)) for _ in range(2)], as_value(row.shape[0])
    for k in span(0, size, LANES):
        x = row.vector(k, only=size - k)
        largest.value = at_least(largest.value, intrinsic("fabs", x))
        poison.value += x * 0
    # The floor keeps the reciprocal finite.
    top = at_least(largest_lane(largest.value), 1e-30)
    factor = LARGEST / top
    for k in span(0, size, LANES):
        rest = row.vector(k, only=size - k) * factor
        rest = where(rest == rest, rest, 0)
        for n, total in enumerate(totals):
            rounded = intrinsic("roundeven", rest)
            integers = Value(emit().fptosi(rounded.raw, INTEGERS))
            replace(targets[n], element=BYTE).store(k, words.as_bytes(integers))
            total.value += integers
            rest = (rest - rounded) * FINE_STEPS
    for n, total in enumerate(totals):
        offsets[n].store(0, sum_lanes(total.value) * words.BYTE_OFFSET)
    return top * (1 / LARGEST) + sum_lanes(poison.value)


def _pair_neighbours(room: View, rows: View) -> View:
    """The rows, with each two neighbouring columns as one word."""
    size = as_value(rows.shape[1])
    for n in span(0, rows.shape[0]):
        for k in span(0, size, 2 * LANES):
            halves = (rows.vector(n, k + start, only=size - k - start) for start in (0, LANES))
            room[n, k // 2] = words.neighbours_as_pairs(*halves)
    return room[: rows.shape[0], : (size + 1) // 2]


def _pair_rows(target: View, rows: View) -> None:
    """At most `LANES` columns, with each two neighbouring rows as one, `LANES` words apart."""
    count, width = map(as_value, rows.shape)
    for k in span(0, count, 2):
        lower = rows.vector(k + 1, only=where(k + 1 < count, width, 0))
        replace(target, strides=(LANES, 1))[k // 2] = words.rows_as_pairs(
            rows.vector(k, only=width), lower
        )
