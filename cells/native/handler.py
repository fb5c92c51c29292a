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
    at_least,
    at_most,
    constant,
    define,
    emit,
    external,
    routine,
    span,
    when,
    where,
)
from cells.native.team import JOINED, LINE, THREADS, Team, add_atomically, counter_words, wait_for
from cells.native.views import View

MAJOR_VERSION, MINOR_VERSION = 0, 3

# Where each field lies in XLA's structures, in 64-bit words.
FRAME = {"extension": 1, "api": 2, "context": 3, "operands": 9, "results": 14}
METADATA = {"in_extension": 3, "version": 3, "traits": 4}
BUFFER = {"data": 3, "rank": 4, "sizes": 5}
API = {"schedule": 17, "count_threads": 18}

# The same for the block. The team's counters follow these.
CALL, MEMBERS, BY_MEMBERS, LEFT, HOLDERS, TEAM = *range(5), LINE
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
    module = ir.Module()
    work = ir.Function(module, ir.FunctionType(VOID, [POINTER, INT]), "work")
    with define(work) as (block, rank):
        _work(kernel, slots, words(block), rank)
    helper = ir.Function(module, ir.FunctionType(VOID, [POINTER]), "help")
    with define(helper) as (block,):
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
    # `vmap` gives every array the same leading axes. Threads share the members along those, if
    # that keeps more of them busy than sharing the work within a member.
    scalar, members = _follow(frame, FRAME["operands"], 0), Variable(1)
    for axis in span(0, scalar.item(BUFFER["rank"])):
        members.value *= _follow(scalar, BUFFER["sizes"]).item(axis)
    wanted = replace(_follow(scalar, BUFFER["data"]), element=INT32).item(0)
    threads = at_most(at_least(wanted, members.value), pool.item(0))

    block = words(external("calloc", POINTER, as_value(TEAM + counter_words(threads)), constant(8)))
    block[CALL], block[MEMBERS] = _as_word(frame.address), members.value
    block[BY_MEMBERS] = where(threads > wanted, 1, 0)
    block[TEAM + THREADS] = block[HOLDERS] = threads
    for _ in span(1, threads):  # This fails only if there is no pool, which counting has ruled out.
        _request(frame, "schedule", _as_word(Value(helper)), _as_word(block.address))
    emit().call(work, [block.address.raw, constant(0).raw])
    wait_for(block[LEFT], add_atomically(block[TEAM + JOINED], CLOSED))
    _let_go(block)
    emit().ret(constant(0).raw)


def _help(work: ir.Function, block: View) -> None:
    rank = add_atomically(block[TEAM + JOINED], 1) + 1
    with when(rank < CLOSED):
        emit().call(work, [block.address.raw, rank.raw])
        add_atomically(block[LEFT], 1)
    _let_go(block)
    emit().ret_void()


def _let_go(block: View) -> None:
    with when(add_atomically(block[HOLDERS], -1) == 1):
        external("free", VOID, block.address)


def _work(kernel: Kernel, slots: Sequence[Slot], block: View, rank: Value) -> None:
    frame, members = _follow(block, CALL), block.item(MEMBERS)
    mapped_axes = _follow(frame, FRAME["operands"], 0).item(BUFFER["rank"])
    by_members = block.item(BY_MEMBERS) != 0
    across, team = (Team.or_alone(flag, block[TEAM:], rank) for flag in (by_members, ~by_members))

    def stack(slot: Slot) -> View:
        buffer = _follow(frame, FRAME["results" if slot.written else "operands"], slot.position)
        sizes = _follow(buffer, BUFFER["sizes"])[mapped_axes:]
        shape = members, *(sizes.item(axis) for axis in range(slot.rank))
        return View.dense(_follow(buffer, BUFFER["data"]).address, shape, ELEMENTS[slot.dtype])

    stacks = list(map(stack, slots))
    with when(rank == 0):
        for array in (array for array, slot in zip(stacks, slots, strict=True) if slot.written):
            _prefer_huge_pages(_as_word(array.address), _as_word(array[members].address))
    for member in across.each(members):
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
