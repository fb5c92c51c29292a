"""Numbers, loops and functions that emit LLVM IR as Python runs them, much as JAX traces."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import jax
from jaxtyping import PyTree
from llvmlite import ir

from cells.backends.native import host

INT, INT32, BYTE, BOOL = (ir.IntType(bits) for bits in (64, 32, 8, 1))
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()

_blocks = itertools.count()
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def emit() -> ir.IRBuilder:
    """The builder of the function that is being defined."""
    return _builder.get()


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}
Operator = Callable[["Value", "Value | float"], "Value"]


def _arithmetic(integer: str, floating: str = "", *, swap: bool = False) -> Operator:
    def method(self: "Value", other: "Value | float") -> "Value":
        is_neutral = type(other) is int and other == _NEUTRAL.get(integer) and not swap
        if is_neutral and not self.is_floating:
            return self  # Indexing makes many of these, and each costs time to emit.
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        if self.is_floating:
            return Value(getattr(emit(), floating)(a.raw, b.raw, flags=["contract"]))
        return Value(getattr(emit(), integer)(a.raw, b.raw))

    return method


def _comparison(symbol: str) -> Operator:
    def method(self: "Value", other: "Value | float") -> "Value":
        floating = emit().fcmp_unordered if symbol == "!=" else emit().fcmp_ordered
        compare = floating if self.is_floating else emit().icmp_signed
        return Value(compare(symbol, self.raw, self.like(other).raw))

    return method


class Value:
    """A number, a vector or an address that is known only when the kernel runs."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw, self.type = raw, raw.type

    @property
    def is_floating(self) -> bool:
        return getattr(self.type, "element", self.type) == FLOAT

    def like(self, other: "Value | float") -> "Value":
        """`other`, given this value's type if it is a Python number."""
        return other if isinstance(other, Value) else constant(other, self.type)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known yet; branch on it with `when`.")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__ = _arithmetic("sdiv")  # Only ever of numbers that are not negative.
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["<", "<=", ">", ">="])
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __neg__(self) -> "Value":
        return Value(emit().fneg(self.raw))

    def __invert__(self) -> "Value":
        return Value(emit().not_(self.raw))


Int = Value | int


def constant(number: float, of: ir.Type = INT) -> Value:
    element = getattr(of, "element", of)
    scalar = ir.Constant(element, float(number) if element == FLOAT else int(number))
    if element is of:
        return Value(scalar)
    vector = ir.FormattedConstant(element, f"splat ({scalar})")  # llvmlite would spell each lane.
    vector.type = of
    return Value(vector)


def as_value(x: Int) -> Value:
    return x if isinstance(x, Value) else constant(x)


def where(flag: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    like = next((x for x in (chosen, otherwise) if isinstance(x, Value)), constant(0)).like
    return Value(emit().select(flag.raw, like(chosen).raw, like(otherwise).raw))


def at_most(x: Value, limit: Value | float) -> Value:
    """NaN in `x` stays NaN, here and in `at_least`."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: Value | float) -> Value:
    return where(x < limit, limit, x)


class Variable:
    """A local that loops and branches may assign."""

    def __init__(self, initial: Int) -> None:
        initial = as_value(initial)
        self._address, self._type = allocate(initial.type), initial.type
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(emit().load(self._address, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        emit().store(new.raw, self._address)


def allocate(of: ir.Type) -> ir.Value:
    """Room on the stack, made once however many loops are around it."""
    with emit().goto_entry_block():
        address = emit().alloca(of)
    address.type = POINTER
    return address


def when(flag: Value) -> AbstractContextManager[None]:
    return emit().if_then(flag.raw)


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    head, body, after = (emit().append_basic_block() for _ in range(3))
    emit().branch(head)
    emit().position_at_end(head)
    emit().cbranch(condition().raw, body, after)
    emit().position_at_end(body)
    yield
    emit().branch(head)
    emit().position_at_end(after)


def span(start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
    """`range` for a loop that runs in the kernel. Python runs its body once, to emit it."""
    index = Variable(start)
    with while_(lambda: index.value < stop):
        yield index.value
        index.value += step


def each(indices: slice) -> Iterator[Value]:
    return span(indices.start, indices.stop)


def pieces(start: Int, stop: Int, size: Int) -> Iterator[slice]:
    """Slices of `size`, or less for the last, that cover `start..stop`."""
    for first in span(start, stop, size):
        yield slice(first, at_most(first + size, stop))


@contextmanager
def define(function: ir.Function) -> Iterator[list[Value]]:
    """Emit the body of `function`, given its arguments. The block must return."""
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = _builder.set(ir.IRBuilder(body))
    try:
        yield list(map(Value, function.args))
    finally:
        _builder.reset(token)


def routine(
    body: Callable[..., Value | None], *, shared: bool = False, returns: ir.Type = VOID
) -> Callable[..., Value]:
    """Emit `body` as a function, once for each set of Python values among its arguments.

    A `shared` one is compiled on its own, once for all the kernels that call it.
    """
    linked: set[str] = set()

    @wraps(body)
    def call(*arguments: PyTree) -> Value:
        leaves, tree = jax.tree.flatten(arguments)
        values = [leaf for leaf in leaves if isinstance(leaf, Value)]
        known = [None if isinstance(leaf, Value) else leaf for leaf in leaves]
        name = f"{body.__module__}.{body.__name__}{known}"
        module = ir.Module() if shared else emit().module
        if name not in module.globals and name not in linked:
            function = ir.Function(module, ir.FunctionType(returns, [x.type for x in values]), name)
            with define(function) as given:
                leaves = [given.pop(0) if x is None else x for x in known]
                if (result := body(*jax.tree.unflatten(tree, leaves))) is None:
                    emit().ret_void()
                else:
                    emit().ret(result.raw)
            if shared:
                host.start_compiling(str(module), name)
                linked.add(name)
            else:
                function.linkage = "internal"
        return external(name, returns, *values)

    return call


@contextmanager
def optimised() -> Iterator[None]:
    """Compile the block on its own, and with optimisation, which a kernel's outer loops go without.

    LLVM takes ten times as long to optimise, and longer still in one large function.
    """
    outer, name = emit().function, f"nnlib.block.{next(_blocks)}"
    function = ir.Function(ir.Module(), ir.FunctionType(VOID, []), name)
    function.scope = outer.scope  # So a value from outside can keep its name, as an argument.
    with define(function):
        yield
        emit().ret_void()
    own = {id(x): x for block in function.blocks for x in (block, *block.instructions)}
    used = {id(x): x for user in own.values() for x in getattr(user, "operands", ())}
    given = [
        x for n, x in used.items() if n not in own and isinstance(x, ir.Instruction | ir.Argument)
    ]
    function.args = [f"{x.type} {x.get_reference()}" for x in given]
    host.start_compiling(str(function.module), name)
    external(name, VOID, *map(Value, given))


def call_address(address: Value, result: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [x.type for x in arguments])
    function = emit().inttoptr(address.raw, signature.as_pointer())
    return Value(emit().call(function, [x.raw for x in arguments]))


def external(name: str, result: ir.Type, *arguments: Value) -> Value:
    """Call a function by name: a routine, one of LLVM's intrinsics, or one of the C library."""
    module, signature = emit().module, ir.FunctionType(result, [x.type for x in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(emit().call(function, [x.raw for x in arguments]))
