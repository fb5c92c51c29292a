"""Multiplying and adding 32-bit words that hold one float32, two bfloat16s or four bytes.

All travel as floats, so that the same loops move and multiply them.
"""

from collections.abc import Callable

from llvmlite import ir

from cells.backends.native.host import FEATURES, LANES
from cells.backends.native.language import BYTE, FLOAT, INT32, Value, emit, external
from cells.backends.native.views import INTEGERS, VECTOR, bitcast, lanes_of

REGISTER = 16  # Of AVX-512, in words.
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
BYTE_OFFSET = 128  # Processors multiply signed by unsigned bytes, so the weights get this added.


class _BFloat16(ir.Type):
    """llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT16 = _BFloat16()


def multiply_add(numbers: str, total: Value, a: Value, b: Value) -> Value:
    """`total` plus the sum of the products within each word. Sums of bytes are integers."""
    if numbers == "float32":
        return total + a * b
    if numbers == "bfloat16":
        return _by_register("avx512bf16.dpbf16ps", FLOAT, (BFLOAT16, 2), total, a, b)
    unsigned = bitcast(bitcast(b, INTEGERS) ^ -0x7F7F7F80, VECTOR)
    if FEATURES.get("avx512vnni"):
        return _by_register("avx512.vpdpbusd", INT32, (INT32, 1), total, unsigned, a)
    x, y = bitcast(a, SHORTS), bitcast(unsigned, SHORTS)
    low, high = _sum_pairs((x << 8) >> 8, y & 255), _sum_pairs(x >> 8, (y >> 8) & 255)
    return bitcast(bitcast(total, INTEGERS) + low + high, VECTOR)


def add(numbers: str, x: Value, y: Value) -> Value:
    if numbers != "int8":
        return x + y
    return bitcast(bitcast(x, INTEGERS) + bitcast(y, INTEGERS), VECTOR)


def neighbours_as_pairs(first: Value, second: Value) -> Value:
    """Two vectors of floats, one after the other, as one of bfloat16 pairs."""
    return _bfloat16s(first, second, lambda n: n)


def rows_as_pairs(upper: Value, lower: Value) -> Value:
    """Each word pairs a lane of `upper` with the same lane of `lower`."""
    return _bfloat16s(upper, lower, lambda n: n // 2 + n % 2 * LANES)


def as_bytes(integers: Value) -> Value:
    """A quarter of a vector of words."""
    return Value(emit().trunc(integers.raw, ir.VectorType(BYTE, LANES)))


def _bfloat16s(first: Value, second: Value, source: Callable[[int], int]) -> Value:
    both = lanes_of(first, second, range(2 * LANES))
    rounded = Value(emit().fptrunc(both.raw, ir.VectorType(BFLOAT16, 2 * LANES)))
    shorts = bitcast(rounded, SHORTS)
    return bitcast(lanes_of(shorts, shorts, list(map(source, range(2 * LANES)))), VECTOR)


def _sum_pairs(x: Value, y: Value) -> Value:
    """LLVM knows this pattern, as x86's `pmaddwd` for one."""
    wide = ir.VectorType(INT32, 2 * LANES)
    products = Value(emit().sext(x.raw, wide)) * Value(emit().sext(y.raw, wide))
    even, odd = (lanes_of(products, products, range(n, 2 * LANES, 2)) for n in range(2))
    return even + odd


def _by_register(
    name: str, sums: ir.Type, factors: tuple[ir.Type, int], total: Value, *operands: Value
) -> Value:
    """An instruction of AVX-512, on each of a vector's two registers."""
    sum_type, factor_type = (
        ir.VectorType(sums, REGISTER),
        ir.VectorType(factors[0], factors[1] * REGISTER),
    )
    halves = []
    for start in range(0, LANES, REGISTER):
        first, *rest = (lanes_of(x, x, range(start, start + REGISTER)) for x in (total, *operands))
        given = bitcast(first, sum_type), *(bitcast(x, factor_type) for x in rest)
        halves.append(external(f"llvm.x86.{name}.512", sum_type, *given))
    return bitcast(lanes_of(halves[0], halves[-1], range(LANES)), VECTOR)
