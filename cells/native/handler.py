"""The function that XLA calls, which starts a kernel on XLA's own threads.

It speaks version 0.3 of the C interface in jaxlib's `include/xla/ffi/api/c_api.h`. Operand 0 is the
number of threads wanted. Result 0 is a block of memory from which they read their arguments,
because they outlive XLA's call frame.
"""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir

from cells.native.language import (
    BYTE,
    FLOAT,
    INT,
    INT32,
    POINTER,
    VOID,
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
from cells.native.team import COUNTER_WORDS, Team, add_atomically
from cells.native.views import View

MAJOR_VERSION, MINOR_VERSION = 0, 3

# Where each field lies in XLA's structures, in 64-bit words.
FRAME = {"extension": 1, "api": 2, "context": 3, "operands": 9, "results": 14, "future": 21}
METADATA = {"in_extension": 3, "version": 3, "traits": 4}
BUFFER = {"data": 3, "rank": 4, "sizes": 5}
API = {"schedule": 17, "count_threads": 18, "create_future": 19, "complete_future": 20}

# The same for the block. It starts with the team's counters.
API_TABLE, FUTURE, THREADS, WORKING, MEMBERS, ARRAYS = range(COUNTER_WORDS, COUNTER_WORDS + 6)

ELEMENTS = {"float32": FLOAT, "uint32": FLOAT, "int32": INT32, "bool": BYTE}
HUGE_PAGE = 2 << 20

Kernel = Callable[[Team, list[View]], None]


class Slot(NamedTuple):
    """One of a kernel's arrays: a result if it is written, and else an operand."""

    written: bool
    index: Any
    rank: int
    dtype: str


def block_bytes(slots: Sequence[Slot]) -> int:
    return 8 * (ARRAYS + sum(1 + slot.rank for slot in slots))


def handler_module(kernel: Kernel, slots: Sequence[Slot]) -> str:
    """LLVM IR with a function "handle", for XLA to call."""
    module = ir.Module()
    work = ir.Function(module, ir.FunctionType(VOID, [POINTER]), "work")
    with define(work) as (block,):
        _work(kernel, slots, _words(block.raw))
    with define(ir.Function(module, ir.FunctionType(INT, [POINTER]), "handle")) as (frame,):
        _handle(work, slots, _words(frame.raw))
    return str(module)


def _handle(work: ir.Function, slots: Sequence[Slot], frame: View) -> None:
    """Returns the address of an error, or zero."""
    with when(frame.item(FRAME["extension"]) != 0):  # XLA asks only for the version.
        metadata = _follow(frame, FRAME["extension"], METADATA["in_extension"])
        metadata[METADATA["version"]] = constant(MAJOR_VERSION | MINOR_VERSION << 32)
        replace(metadata[METADATA["traits"]], element=INT32)[()] = constant(0)
        emit().ret(constant(0).raw)

    def ask(function: str, *fields: Any) -> View:
        request, error = _request(_follow(frame, FRAME["api"]), function, *fields)
        with when(error != 0):
            emit().ret(error.raw)
        return request

    block = _follow(frame, FRAME["results"], 0, BUFFER["data"])
    _describe_arrays(frame, slots, block)
    context, pool = frame.item(FRAME["context"]), _words(allocate(INT))
    ask("count_threads", context, _as_word(pool.address.raw))
    wanted = replace(_follow(frame, FRAME["operands"], 0, BUFFER["data"]), element=INT32)
    threads = at_most(wanted.item(0), pool.item(0))
    for place in span(0, COUNTER_WORDS):
        block[place] = constant(0)
    block[API_TABLE] = frame.item(FRAME["api"])
    block[THREADS] = block[WORKING] = threads
    with when(threads > 1):
        block[FUTURE] = frame[FRAME["future"]] = ask("create_future", 0).item(2)
    for _ in span(1, threads):
        ask("schedule", context, _as_word(work), _as_word(block.address.raw))
    emit().call(work, [block.address.raw])
    emit().ret(constant(0).raw)


def _describe_arrays(frame: View, slots: Sequence[Slot], block: View) -> None:
    """Write each array's address and sizes. Leading axes from `vmap` are counted as members."""
    scalar = _follow(frame, FRAME["operands"], 0)
    mapped_axes, members = scalar.item(BUFFER["rank"]), Variable(1)
    for axis in span(0, mapped_axes):
        members.value *= _follow(scalar, BUFFER["sizes"]).item(axis)
    block[MEMBERS], place = members.value, ARRAYS
    for slot in slots:
        buffer = _follow(frame, FRAME["results" if slot.written else "operands"], slot.index)
        _describe_array(block[place:], buffer, mapped_axes)
        place += 1 + slot.rank


@routine
def _describe_array(description: View, buffer: View, mapped_axes: Value) -> None:
    description[0] = buffer.item(BUFFER["data"])
    for axis in span(mapped_axes, buffer.item(BUFFER["rank"])):
        description[1 + axis - mapped_axes] = _follow(buffer, BUFFER["sizes"]).item(axis)


def _work(kernel: Kernel, slots: Sequence[Slot], block: View) -> None:
    """What each thread runs. The last to finish tells XLA, which may then free the block."""
    threads, members, place, stacks = block.item(THREADS), block.item(MEMBERS), ARRAYS, []
    for slot in slots:
        shape = members, *(block.item(place + 1 + axis) for axis in range(slot.rank))
        stacks.append(View.dense(_follow(block, place).address, shape, ELEMENTS[slot.dtype]))
        place += 1 + slot.rank
    team = Team(block, threads)
    for _ in team.each(1):
        for stack in (stack for stack, slot in zip(stacks, slots, strict=True) if slot.written):
            _prefer_huge_pages(_as_word(stack.address.raw), _as_word(stack[members].address.raw))
    for member in span(0, members):
        kernel(team, [stack[member] for stack in stacks])
    with when((add_atomically(block[WORKING], -1) == 1) & (threads > 1)):
        _request(_follow(block, API_TABLE), "complete_future", block.item(FUTURE))
    emit().ret_void()


@routine
def _prefer_huge_pages(start: Value, stop: Value) -> None:
    """Large arrays are mapped afresh at every call, and small pages take long to fault in."""
    with when(stop - start >= 2 * HUGE_PAGE):
        start, stop = (start + (HUGE_PAGE - 1)) & -HUGE_PAGE, stop & -HUGE_PAGE
        external("madvise", INT32, start, stop - start, constant(mmap.MADV_HUGEPAGE, INT32))


def _request(api: View, function: str, *fields: Any) -> tuple[View, Value]:
    """Call XLA with a structure of its own size, no extension, and `fields`."""
    size = 2 + len(fields)
    request = _words(allocate(ir.ArrayType(INT, size)))
    for place, word in enumerate([8 * size, 0, *fields]):
        request[place] = as_value(word)
    signature = ir.FunctionType(INT, [POINTER]).as_pointer()
    callee = emit().inttoptr(api.item(API[function]).raw, signature)
    return request, Value(emit().call(callee, [request.address.raw]))


def _words(address: ir.Value) -> View:
    return View(Value(address), (0,), (1,), INT)


def _follow(structure: View, *places: int) -> View:
    """Go through the address at each place in turn."""
    for place in places:
        structure = _words(emit().load(structure[place].address.raw, typ=POINTER))
    return structure


def _as_word(address: ir.Value) -> Value:
    return Value(emit().ptrtoint(address, INT))
