"""The function that XLA calls, which runs a kernel with help from XLA's own threads.

Operand 0 holds the number of threads that one member of a `vmap` wants, and the most that may run.

A helper may start long after the call has returned, if the pool is busy, and waiting for it could
deadlock. So the threads meet in a block of memory of their own, which the last to let go frees.
"""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from cells.backends.native.ffi_layout import OFFSETS, VERSION, offset
from cells.backends.native.language import (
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
    call_address,
    constant,
    define,
    emit,
    external,
    routine,
    span,
    when,
    where,
)
from cells.backends.native.team import LINE, THREADS, Team, add_atomically, counter_words, wait_for
from cells.backends.native.views import View

OPERANDS = offset("CallFrame", "args") + offset("Args", "args")
RESULTS = offset("CallFrame", "rets") + offset("Rets", "rets")
DATA, RANK, SIZES = (offset("Buffer", field) for field in ("data", "rank", "dims"))

# Where each field of the block lies, in 64-bit words. The team's counters follow these.
WORK, FRAME, MEMBERS, BY_MEMBERS, JOINED, LEFT, HOLDERS, TEAM = *range(7), LINE
CLOSED = 1 << 32  # Added to JOINED when the work is done.

ELEMENTS = {"float32": FLOAT, "int32": INT32, "bool": BYTE, "int8": BYTE}
HUGE_PAGE = 2 << 20

EmitKernel = Callable[[Team, list[View]], None]


class Slot(NamedTuple):
    """One of a kernel's arrays: a result if it is written, and else an operand."""

    written: bool
    position: int
    rank: int
    dtype: str


def handler_module(name: str, kernel: EmitKernel | None, slots: Sequence[Slot]) -> str:
    """LLVM IR with a function `name`, for XLA to call."""
    module = ir.Module()
    work = ir.Function(module, ir.FunctionType(VOID, [POINTER, INT]), "work")
    work.linkage = "internal"
    with define(work) as (block, rank):
        if kernel is not None:
            _work(kernel, slots, words(block), rank)
        emit().ret_void()
    with define(ir.Function(module, ir.FunctionType(INT, [POINTER]), name)) as (frame,):
        emit().ret(_handle(frame, _as_word(Value(work))).raw)
    return str(module)


@partial(routine, shared=True, returns=INT)
def _handle(call_frame: Value, work: Value) -> Value:
    """Run `work(block, rank)` on this thread and its helpers. Returns an error's address, or 0."""
    frame = words(call_frame)
    extension = offset("CallFrame", "extension_start")
    with when(frame.item(extension) != 0):  # XLA asks only for the version.
        metadata = _follow(frame, extension, offset("Metadata_Extension", "metadata"))
        version = offset("Metadata", "api_version") + offset("Api_Version", "major_version")
        metadata[version] = constant(VERSION[0] | VERSION[1] << 32)
        replace(metadata[offset("Metadata", "traits")], element=INT32)[()] = constant(0)
        emit().ret(constant(0).raw)

    pool = words(Value(allocate(INT)))
    error = _request(frame, "ThreadPool_NumThreads", num_threads=_as_word(pool.address))
    with when(error != 0):
        emit().ret(error.raw)
    # `vmap` gives every array the same leading axes. Threads share the members along those, if
    # that keeps more of them busy than sharing the work within a member.
    asked, members = _follow(frame, OPERANDS, 0), Variable(1)
    for axis in span(0, asked.item(RANK) - 1):
        members.value *= _follow(asked, SIZES).item(axis)
    wanted, cores = (replace(_follow(asked, DATA), element=INT32).item(n) for n in range(2))
    threads = at_most(at_most(at_least(wanted, members.value), cores), pool.item(0))

    block = words(external("calloc", POINTER, as_value(TEAM + counter_words(threads)), constant(8)))
    block[WORK], block[FRAME], block[MEMBERS] = work, _as_word(call_frame), members.value
    block[BY_MEMBERS] = where(threads > wanted, 1, 0)
    block[TEAM + THREADS] = block[HOLDERS] = threads
    helper = ir.Function(emit().module, ir.FunctionType(VOID, [POINTER]), "nnlib_help")
    with define(helper) as (given,):
        _help(words(given))
    for _ in span(1, threads):  # This fails only if there is no pool, which counting has ruled out.
        task, data = _as_word(Value(helper)), _as_word(block.address)
        _request(frame, "ThreadPool_Schedule", task=task, data=data)
    call_address(work, VOID, block.address, constant(0))
    wait_for(block[LEFT], add_atomically(block[JOINED], CLOSED))
    _let_go(block)
    return constant(0)


def _help(block: View) -> None:
    rank = add_atomically(block[JOINED], 1) + 1
    with when(rank < CLOSED):
        call_address(block.item(WORK), VOID, block.address, rank)
        add_atomically(block[LEFT], 1)
    _let_go(block)
    emit().ret_void()


def _let_go(block: View) -> None:
    with when(add_atomically(block[HOLDERS], -1) == 1):
        external("free", VOID, block.address)


def _work(kernel: EmitKernel, slots: Sequence[Slot], block: View, rank: Value) -> None:
    frame, members = _follow(block, FRAME), block.item(MEMBERS)
    mapped_axes = _follow(frame, OPERANDS, 0).item(RANK) - 1
    by_members = block.item(BY_MEMBERS) != 0
    across, team = (Team.or_alone(flag, block[TEAM:], rank) for flag in (by_members, ~by_members))

    def stack(slot: Slot) -> View:
        buffer = _follow(frame, RESULTS if slot.written else OPERANDS, slot.position)
        sizes = _follow(buffer, SIZES)[mapped_axes:]
        shape = members, *(sizes.item(axis) for axis in range(slot.rank))
        return View.dense(_follow(buffer, DATA).address, shape, ELEMENTS[slot.dtype])

    stacks = list(map(stack, slots))
    if hasattr(mmap, "MADV_HUGEPAGE"):  # Some builds of Python lack it, and it is only advice.
        with when(rank == 0):
            for array in (array for array, slot in zip(stacks, slots, strict=True) if slot.written):
                _prefer_huge_pages(_as_word(array.address), _as_word(array[members].address))
    for member in across.each(members):
        kernel(team, [array[member] for array in stacks])


@partial(routine, shared=True)
def _prefer_huge_pages(start: Value, stop: Value) -> None:
    """Large arrays are mapped afresh at every call, and small pages take long to fault in."""
    with when(stop - start >= 2 * HUGE_PAGE):
        start, stop = (start + (HUGE_PAGE - 1)) & -HUGE_PAGE, stop & -HUGE_PAGE
        external("madvise", INT32, start, stop - start, constant(mmap.MADV_HUGEPAGE, INT32))


def _request(frame: View, function: str, **fields: Int) -> Value:
    """Call XLA with a structure of its own size, no extension, the call's context and `fields`."""
    structure = f"{function}_Args"
    size = 2 + len(OFFSETS[structure])
    request = words(Value(allocate(ir.ArrayType(INT, size))))
    request[0], request[1] = constant(8 * size), constant(0)
    for field, word in (fields | {"ctx": frame.item(offset("CallFrame", "ctx"))}).items():
        request[offset(structure, field)] = as_value(word)
    api = _follow(frame, offset("CallFrame", "api"))
    return call_address(api.item(offset("Api", function)), INT, request.address)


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
