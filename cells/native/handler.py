"""The function that XLA calls, which runs a kernel with help from XLA's own threads.

It speaks version 0.3 of the C interface in jaxlib's `include/xla/ffi/api/c_api.h`. Operand 0 is the
number of threads wanted.

A helper may start long after the call has returned, if the pool is busy, and waiting for it could
deadlock. So the threads meet in a block of memory of their own, which the last to let go frees.
"""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from llvmlite import ir

from cells.native.language import (
    BYTE,
    FLOAT,
    INT,
    INT32,
    POINTER,
    VOID,
    Int,
    Value,
    Variable,
    allocate,
    as_value,
    at_most,
    constant,
    define,
    emit,
    external,
    routine,
    span,
    when,
)
from cells.native.team import COUNTER_WORDS, Team, add_atomically, wait_for
from cells.native.views import View

MAJOR_VERSION, MINOR_VERSION = 0, 3

# Where each field lies in XLA's structures, in 64-bit words.
FRAME = {"extension": 1, "api": 2, "context": 3, "operands": 9, "results": 14}
METADATA = {"in_extension": 3, "version": 3, "traits": 4}
BUFFER = {"data": 3, "rank": 4, "sizes": 5}
API = {"schedule": 17, "count_threads": 18}

# The same for the block. It starts with the team's counters.
CALL, THREADS, JOINED, LEFT, HOLDERS, BLOCK_WORDS = range(COUNTER_WORDS, COUNTER_WORDS + 6)
CLOSED = 1 << 32  # Added to JOINED when the work is done.

ELEMENTS = {"float32": FLOAT, "uint32": FLOAT, "int32": INT32, "bool": BYTE}
HUGE_PAGE = 2 << 20

Kernel = Callable[[Team, list[View]], None]


class Slot(NamedTuple):
    """One of a kernel's arrays: a result if it is written, and else an operand."""

    written: bool
    position: int
    rank: int
    dtype: str


def handler_module(kernel: Kernel, slots: Sequence[Slot]) -> str:
    """LLVM IR with a function "handle", for XLA to call."""
    module, takes_block = ir.Module(), ir.FunctionType(VOID, [POINTER])
    with define(work := ir.Function(module, takes_block, "work")) as (block,):
        _work(kernel, slots, words(block))
    with define(helper := ir.Function(module, takes_block, "help")) as (block,):
        _help(work, words(block))
    with define(ir.Function(module, ir.FunctionType(INT, [POINTER]), "handle")) as (frame,):
        _handle(work, helper, words(frame))
    return str(module)


def _handle(work: ir.Function, helper: ir.Function, frame: View) -> None:
    """Returns the address of an error, or zero."""
    with when(frame.item(FRAME["extension"]) != 0):  # XLA asks only for the version.
        metadata = _follow(frame, FRAME["extension"], METADATA["in_extension"])
        metadata[METADATA["version"]] = constant(MAJOR_VERSION | MINOR_VERSION << 32)
        replace(metadata[METADATA["traits"]], element=INT32)[()] = constant(0)
        emit().ret(constant(0).raw)

    pool = words(Value(allocate(INT)))
    error = _request(frame, "count_threads", _as_word(pool.address))
    with when(error != 0):
        emit().ret(error.raw)
    wanted = replace(_follow(frame, FRAME["operands"], 0, BUFFER["data"]), element=INT32)
    threads = at_most(wanted.item(0), pool.item(0))

    block = words(external("calloc", POINTER, constant(BLOCK_WORDS), constant(8)))
    block[CALL] = _as_word(frame.address)
    block[THREADS] = block[HOLDERS] = threads
    for _ in span(1, threads):  # This fails only if there is no pool, which counting has ruled out.
        _request(frame, "schedule", _as_word(Value(helper)), _as_word(block.address))
    emit().call(work, [block.address.raw])
    wait_for(block[LEFT], add_atomically(block[JOINED], CLOSED))
    _let_go(block)
    emit().ret(constant(0).raw)


def _help(work: ir.Function, block: View) -> None:
    with when(add_atomically(block[JOINED], 1) < CLOSED):
        emit().call(work, [block.address.raw])
        add_atomically(block[LEFT], 1)
    _let_go(block)
    emit().ret_void()


def _let_go(block: View) -> None:
    with when(add_atomically(block[HOLDERS], -1) == 1):
        external("free", VOID, block.address)


def _work(kernel: Kernel, slots: Sequence[Slot], block: View) -> None:
    """`vmap` gives every array the same leading axes, and the kernel runs for each member."""
    frame, count = _follow(block, CALL), Variable(1)
    scalar = _follow(frame, FRAME["operands"], 0)
    mapped_axes = scalar.item(BUFFER["rank"])
    for axis in span(0, mapped_axes):
        count.value *= _follow(scalar, BUFFER["sizes"]).item(axis)
    members, team = count.value, Team(block, block.item(THREADS))

    def stack(slot: Slot) -> View:
        buffer = _follow(frame, FRAME["results" if slot.written else "operands"], slot.position)
        sizes = _follow(buffer, BUFFER["sizes"])[mapped_axes:]
        shape = members, *(sizes.item(axis) for axis in range(slot.rank))
        return View.dense(_follow(buffer, BUFFER["data"]).address, shape, ELEMENTS[slot.dtype])

    stacks = list(map(stack, slots))
    for _ in team.each(1):
        for array in (array for array, slot in zip(stacks, slots, strict=True) if slot.written):
            _prefer_huge_pages(_as_word(array.address), _as_word(array[members].address))
    for member in span(0, members):
        kernel(team, [array[member] for array in stacks])
    emit().ret_void()


@routine
def _prefer_huge_pages(start: Value, stop: Value) -> None:
    """Large arrays are mapped afresh at every call, and small pages take long to fault in."""
    with when(stop - start >= 2 * HUGE_PAGE):
        start, stop = (start + (HUGE_PAGE - 1)) & -HUGE_PAGE, stop & -HUGE_PAGE
        external("madvise", INT32, start, stop - start, constant(mmap.MADV_HUGEPAGE, INT32))


def _request(frame: View, function: str, *fields: Int) -> Value:
    """Call XLA with a structure of its own size, no extension, the call's context and `fields`."""
    size = 3 + len(fields)
    request = words(Value(allocate(ir.ArrayType(INT, size))))
    for place, word in enumerate([8 * size, 0, frame.item(FRAME["context"]), *fields]):
        request[place] = as_value(word)
    address = _follow(frame, FRAME["api"]).item(API[function])
    callee = emit().inttoptr(address.raw, ir.FunctionType(INT, [POINTER]).as_pointer())
    return Value(emit().call(callee, [request.address.raw]))


def words(address: Value) -> View:
    """Memory as 64-bit words, however many there are."""
    return View(address, (0,), (1,), INT)


def _follow(structure: View, *places: int) -> View:
    """Go through the address at each place in turn."""
    for place in places:
        structure = words(Value(emit().load(structure[place].address.raw, typ=POINTER)))
    return structure


def _as_word(address: Value) -> Value:
    return Value(emit().ptrtoint(address.raw, INT))
