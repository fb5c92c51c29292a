"""Arrays inside a kernel, which are indexed and sliced as NumPy's are. Nothing is checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from llvmlite import ir

from cells.backends.native.host import HAS_MASKED_MOVES, LANES
from cells.backends.native.language import (
    BOOL,
    BYTE,
    FLOAT,
    INT,
    INT32,
    VOID,
    Int,
    Value,
    Variable,
    allocate,
    as_value,
    at_least,
    constant,
    emit,
    external,
    when,
)

VECTOR, INTEGERS, FLAGS = (ir.VectorType(element, LANES) for element in (FLOAT, INT32, BOOL))
FLOATS_A_LINE = 16
_FIRST_LANE = ir.Constant(INTEGERS, [0] * LANES)
# A field of a kernel's arguments: a `View` inside the kernel, and outside what `launch` takes.
Buffer = Any
Indices = Int | slice | tuple[Int | slice, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class View:
    address: Value
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]  # In elements.
    element: ir.Type = field(default=FLOAT, metadata={"static": True})

    @classmethod
    def dense(cls, address: Value, shape: tuple[Int, ...], element: ir.Type) -> "View":
        strides: list[Int] = [1]
        for size in shape[:0:-1]:
            strides.insert(0, size * strides[0])
        return cls(address, shape, tuple(strides), element)

    def __getitem__(self, indices: Indices) -> "View":
        indices = indices if isinstance(indices, tuple) else (indices,)
        indices += (slice(None),) * (len(self.shape) - len(indices))
        offset: Int = 0
        shape, strides = [], []
        for index, size, stride in zip(indices, self.shape, self.strides, strict=True):
            if isinstance(index, slice):
                start = 0 if index.start is None else index.start
                shape.append(_difference(size if index.stop is None else index.stop, start))
                strides.append(stride)
                index = start
            if isinstance(index, Value) or index:
                offset += index * stride
        address = self.address
        if isinstance(offset, Value) or offset:
            address = Value(
                emit().gep(address.raw, [as_value(offset).raw], source_etype=self.element)
            )
        return View(address, tuple(shape), tuple(strides), self.element)

    def __setitem__(self, indices: Indices, value: Value) -> None:
        """Store a number, or a vector that starts there."""
        raw = value.raw if value.is_floating else emit().trunc(value.raw, self.element)
        emit().store(raw, self[indices].address.raw, align=4)

    @property
    def T(self) -> "View":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def item(self, *indices: Int) -> Value:
        """A float, or an integer widened to 64 bits."""
        raw = emit().load(self[indices].address.raw, typ=self.element)
        return Value(raw if self.element == FLOAT else emit().sext(raw, INT))

    def store(self, index: Int, vector: Value) -> None:
        """A vector of any type, which takes at most the room of floats."""
        emit().store(vector.raw, self[index].address.raw, align=4)

    def vector(self, *indices: Int, only: Value | None = None, of: ir.Type = VECTOR) -> Value:
        """The `LANES` floats that start there. All but the first `only` are zero, and not read."""
        start = self[indices]
        if only is not None and HAS_MASKED_MOVES:
            name, alignment = f"llvm.masked.load.v{LANES}f32.p0", constant(4, INT32)
            operands = start.address, alignment, first_lanes(only), constant(0, VECTOR)
            return external(name, VECTOR, *operands)
        address = start.address
        if only is not None:
            whole, source = _spare_vector(), Variable(address)
            with emit().if_then((only < LANES).raw, likely=False):
                whole[()], source.value = constant(0, VECTOR), whole.address
                copy(whole, replace(start, shape=(only,)))
            address = source.value
        return Value(emit().load(address.raw, typ=of, align=4))

    def is_true(self, *indices: Int) -> Value:
        """Any byte but 0 counts, since flags may come from another branch of a mapped `cond`."""
        return self.item(*indices) != 0

    def prefetch(self, *indices: Int) -> None:
        """Ask for a cache line. It may lie past the array's end."""
        read, keep, data = (constant(flag, INT32) for flag in (0, 3, 1))
        external("llvm.prefetch.p0", VOID, self[indices].address, read, keep, data)


def _difference(stop: Int, start: Int) -> Int:
    return stop - start if isinstance(start, Value) or start else stop


def splat(x: Value) -> Value:
    """A vector with `x` in every lane."""
    empty = constant(0, ir.VectorType(x.type, LANES)).raw
    first = emit().insert_element(empty, x.raw, ir.Constant(INT32, 0))
    return Value(emit().shuffle_vector(first, empty, _FIRST_LANE))


def lane_numbers() -> Value:
    return Value(ir.Constant(INTEGERS, list(range(LANES))))


def first_lanes(count: Value) -> Value:
    """Flags for the first `count` lanes, which may be more than there are."""
    return lane_numbers() < splat_integer(count)


def splat_integer(x: Value) -> Value:
    return splat(Value(emit().trunc(x.raw, INT32)))


def bitcast(x: Value, to: ir.Type) -> Value:
    return Value(emit().bitcast(x.raw, to))


def lanes_of(x: Value, y: Value, lanes: Sequence[int]) -> Value:
    """A vector of some lanes of `x`, and of `y`, whose lanes are numbered after those."""
    numbers = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
    return Value(emit().shuffle_vector(x.raw, y.raw, numbers))


def sum_lanes(x: Value) -> Value:
    """The sum, in every lane."""
    return splat(_reduce_lanes(Value.__add__, x))


def largest_lane(x: Value) -> Value:
    """The largest, in every lane. It may pass over NaN."""
    return splat(_reduce_lanes(at_least, x))


def to_float(x: Value) -> Value:
    """Of an integer, or of a vector of them."""
    return Value(emit().sitofp(x.raw, VECTOR if x.type == INTEGERS else FLOAT))


def _reduce_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Pairwise, in a fixed order."""
    for half in (LANES >> n for n in range(1, LANES.bit_length())):
        x = combine(lanes_of(x, x, range(half)), lanes_of(x, x, range(half, 2 * half)))
    return Value(emit().extract_element(x.raw, ir.Constant(INT32, 0)))


def store_first_lanes(count: Value, stores: Sequence[tuple[View, Value]]) -> None:
    """Store vectors at the start of their views. Some CPUs are slow to store part of one."""
    with when(count >= LANES):
        for target, vector in stores:
            target[()] = vector
    with when(count < LANES):
        name, alignment = f"llvm.masked.store.v{LANES}f32.p0", constant(4, INT32)
        only = first_lanes(count) if HAS_MASKED_MOVES else None
        for target, vector in stores:
            if only is None:
                whole = _spare_vector()
                whole[()] = vector
                copy(target, replace(whole, shape=(count,)))
            else:
                external(name, VOID, vector, target.address, alignment, only)


def _spare_vector() -> View:
    """Without masked moves, LLVM would branch for each lane. A copy by the stack is shorter."""
    return View(Value(allocate(VECTOR)), (LANES,), (1,))


def on_the_stack(rows: int, columns: int) -> View:
    address = allocate(ir.ArrayType(FLOAT, rows * columns))
    address.align = 64
    return View.dense(Value(address), (rows, columns), FLOAT)


def copy(target: View, source: View) -> None:
    """Copy a row of floats to the start of `target`."""
    size, volatile = as_value(4 * source.shape[0]), constant(False, BOOL)
    external("llvm.memcpy.p0.p0.i64", VOID, target.address, source.address, size, volatile)


def clear(row: View) -> None:
    size, volatile = as_value(4 * row.shape[0]), constant(False, BOOL)
    external("llvm.memset.p0.i64", VOID, row.address, constant(0, BYTE), size, volatile)
