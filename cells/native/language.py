"""Numbers, loops and functions that emit LLVM IR as Python runs them, much as JAX traces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import jax
from llvmlite import ir

from cells.native import host

INT, INT32, BYTE, BOOL = (ir.IntType(bits) for bits in (64, 32, 8, 1))
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def emit() -> ir.IRBuilder:
    """The builder of the function that is being defined."""
    return _builder.get()


def _arithmetic(integer: str, floating: str = "", *, swap: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        if self.is_floating:
            return Value(getattr(emit(), floating)(a.raw, b.raw, flags=["contract"]))
        return Value(getattr(emit(), integer)(a.raw, b.raw))

    return method


def _comparison(symbol: str) -> Any:
    def method(self: "Value", other: Any) -> "Value":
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

    def like(self, other: Any) -> "Value":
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
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["<", "<=", ">", ">="])
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __neg__(self) -> "Value":
        return Value(emit().fneg(self.raw))

    def __invert__(self) -> "Value":
        return Value(emit().not_(self.raw))


Int = Value | int


def constant(number: Any, of: ir.Type = INT) -> Value:
    element = getattr(of, "element", of)
    scalar = ir.Constant(element, float(number) if element == FLOAT else int(number))
    return Value(scalar if element is of else ir.Constant(of, [scalar] * of.count))


def as_value(x: Int) -> Value:
    return x if isinstance(x, Value) else constant(x)


def where(flag: Value, chosen: Any, otherwise: Any) -> Value:
    like = (chosen if isinstance(chosen, Value) else as_value(otherwise)).like
    return Value(emit().select(flag.raw, like(chosen).raw, like(otherwise).raw))


def at_most(x: Value, limit: Any) -> Value:
    """NaN in `x` stays NaN, here and in `at_least`."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: Any) -> Value:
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


def when(flag: Value) -> Any:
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


def routine(body: Callable[..., None], *, shared: bool = False) -> Callable[..., None]:
    """Emit `body` as a function, once for each set of Python values among its arguments.

    A `shared` one is compiled on its own, once for all the kernels that call it.
    """
    linked: set[str] = set()

    @wraps(body)
    def call(*arguments: Any) -> None:
        leaves, tree = jax.tree.flatten(arguments)
        values = [leaf for leaf in leaves if isinstance(leaf, Value)]
        known = [None if isinstance(leaf, Value) else leaf for leaf in leaves]
        name = f"{body.__module__}.{body.__name__}{known}"
        module = ir.Module() if shared else emit().module
        if name not in module.globals and name not in linked:
            function = ir.Function(module, ir.FunctionType(VOID, [x.type for x in values]), name)
            with define(function) as given:
                body(*jax.tree.unflatten(tree, [given.pop(0) if x is None else x for x in known]))
                emit().ret_void()
            if shared:
                host.export_function(str(module), name)
                linked.add(name)
            else:
                function.linkage = "internal"
        external(name, VOID, *values)

    return call


def external(name: str, result: ir.Type, *arguments: Value) -> Value:
    """Call a function by name: a routine, one of LLVM's intrinsics, or one of the C library."""
    module, signature = emit().module, ir.FunctionType(result, [x.type for x in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(emit().call(function, [x.raw for x in arguments]))
