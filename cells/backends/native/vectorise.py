"""Translating a JAX function into operations on a kernel's vectors, so it is written only once."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike
from jaxtyping import Array

from cells.backends.native import elementary
from cells.backends.native.language import Value, constant, emit, where
from cells.backends.native.views import FLAGS, INTEGERS, VECTOR
from cells.jaxprs import interpret


def _integer_power(x: Value, y: int) -> Value:
    power = reduce(operator.mul, [x] * abs(y)) if y else x.like(1)
    return 1 / power if y < 0 else power


def _constant(number: float) -> Value:
    return constant(number, {bool: FLAGS, int: INTEGERS, float: VECTOR}[type(number)])


RULES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg"]},
    **{name: getattr(operator, name) for name in ["lt", "le", "gt", "ge", "eq", "ne"]},
    **{name: getattr(elementary, name) for name in ["exp", "expm1", "tanh", "log", "log1p"]},
    **{name: getattr(elementary, name) for name in ["sin", "cos", "erf", "erfc"]},
    **{name: partial(elementary.intrinsic, name) for name in ["floor", "ceil", "sqrt"]},
    "round": elementary.nearest_integer,
    "pow": elementary.power,
    # Newer versions of JAX write the derivative of erf with these two.
    "polynomial": lambda x, *coefficients: elementary.polynomial(x, coefficients),
    "bitcast_convert_type": lambda x: elementary.bitcast(x, INTEGERS if x.is_floating else VECTOR),
    "constant": _constant,
    "add_any": operator.add,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "xor": operator.xor,
    "shift_right_logical": lambda x, y: Value(emit().lshr(x.raw, y.raw)),
    "from_integer": lambda x: Value(emit().sitofp(x.raw, VECTOR)),
    "abs": partial(elementary.intrinsic, "fabs"),
    "rsqrt": lambda x: 1 / elementary.intrinsic("sqrt", x),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "logistic": lambda x: 1 / (1 + elementary.exp(-x)),
    "max": lambda x, y: where((x > y) | (x != x), x, y),
    "min": lambda x, y: where((x < y) | (x != x), x, y),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "select_n": lambda flag, otherwise, chosen: where(flag, chosen, otherwise),
    "integer_pow": _integer_power,
    "as_flag": lambda x: x != 0,
    "as_number": lambda flag: where(flag, constant(1, VECTOR), 0),
}
PARAMETERS = {"integer_pow": ["y"], "round": ["rounding_method"]}
IDENTITIES = {"broadcast_in_dim", "copy", "reshape", "stop_gradient"}
KNOWN = {*RULES, *IDENTITIES, "square", "convert_element_type", "iota"}
TAKE_FLAGS = {"and", "or", "not", "select_n", "convert_element_type", "broadcast_in_dim"}
TAKE_INTEGERS = {
    "add",
    "mul",
    "and",
    "xor",
    "shift_right_logical",
    "lt",
    "iota",
    "broadcast_in_dim",
}
PRODUCTS = "product", "transposed"

_stage = Primitive("stage")
_stage.def_abstract_eval(lambda *_, operation: ShapedArray((1, operation.width), np.float32))


def stage(name: str, width: int, *rows: Array, matrix: str = "", gates: tuple = ()) -> Array:
    """Mark what is not pointwise: one of `PRODUCTS`, a "mean", or a gate's ready "input"."""
    parameters = rows[0].shape[1] if rows else 0, matrix, gates
    return _stage.bind(*rows, operation=Operation(name, (), parameters, width))


class Operation(NamedTuple):
    """One of `RULES`, or a `stage`, on the results of earlier operations, by their numbers.

    A stage's parameters are its operands' width, its matrix, and that matrix's gates. Only stages,
    and operations with no operands, have a `width`. 1 means the same for all units.
    """

    name: str
    operands: tuple[int, ...] = ()
    parameters: tuple[Any, ...] = ()
    width: int = 0


class Program:
    """A traced function of rows, as a list of operations that starts with its arguments.

    It holds every constant. `unsupported` names the first thing that a kernel cannot do, if any.
    """

    def __init__(self, traced: ClosedJaxpr, tree: PyTreeDef) -> None:
        self.unsupported: str | None = None
        self.operations = [Operation("argument", width=x.shape[1]) for x in traced.in_avals]
        inputs = [*map(self._constant, traced.consts), *range(len(traced.in_avals))]
        results = interpret(traced.jaxpr, inputs, self._constant, self._translate)
        self.tree, self.widths = tree, [result.shape[1] for result in traced.out_avals]
        self.results = results
        for result in traced.out_avals:
            if result.dtype != np.float32:
                self._refuse(f"a {result.dtype} result")

    def __repr__(self) -> str:
        return f"Program({self.operations}, {self.results}, {self.widths}, {self.tree})"

    def _constant(self, value: ArrayLike) -> int:
        if isinstance(value, jax.core.Tracer) or np.ndim(value):
            return self._refuse("an array from outside it")
        number = np.asarray(value)
        kept_types = np.bool_, np.int32
        item = number.item() if number.dtype in kept_types else float(number.real)
        return self._new(Operation("constant", (), (item,), 1))

    def _translate(self, equation: JaxprEqn, operands: list[int]) -> list[int]:
        name = equation.primitive.name
        if equation.primitive is _stage:
            return [self._new(equation.params["operation"]._replace(operands=tuple(operands)))]
        if name not in KNOWN:
            return [self._refuse(name)] * len(equation.outvars)
        types = [getattr(x.aval, "dtype", None) for x in (*equation.invars, *equation.outvars)]
        given, result = types[:-1], types[-1]
        if not _has_usable_types(name, given, result):
            return [self._refuse(f"{name} of {', '.join(map(str, given))}")]
        if name == "iota":
            return [self._new(Operation(name, width=equation.params["shape"][1]))]
        if name == "pow" and given[1] == np.int32:
            operands = [operands[0], self._append("from_integer", operands[1])]
        if name == "convert_element_type":
            if given[0] == np.int32:
                operands = [self._append("from_integer", *operands)]
            if (given[0] == np.bool_) == (result == np.bool_):
                return operands
            name = "as_flag" if result == np.bool_ else "as_number"
        parameters = tuple(equation.params[key] for key in PARAMETERS.get(name, []))
        return [self._append(name, *operands, parameters=parameters)]

    def _append(self, name: str, *operands: int, parameters: tuple[object, ...] = ()) -> int:
        """Add an operation, with those of XLA's rewrites that can turn NaN or infinity finite.

        A cell that is finite on the other back ends, in any version of JAX, is then so in a kernel.
        """
        add = self._append
        match name, [self.operations[n][:2] for n in operands]:
            case "mul", [("as_number", (flag,)), _]:
                return add("select_n", flag, self._constant(0.0), operands[1])
            case "mul", [_, ("as_number", _)]:
                return add("mul", *operands[::-1])
            case "mul" | "div", [("exp", (x,)), ("exp", (y,))]:
                return add("exp", add("add" if name == "mul" else "sub", x, y))
            case "div", [_, ("exp", (y,))]:
                return add("mul", operands[0], add("exp", add("neg", y)))
            case "log", [("exp", (x,))]:
                return x
            case "pow", [("exp", (x,)), _]:
                return add("exp", self._times_unless_zero(operands[1], x))
            case "log", [("pow", (x, y))]:
                return self._times_unless_zero(y, add("log", add("abs", x)))
            case "sqrt", [("mul", (x, y))] if x == y:
                return add("abs", x)
            case "square", _:
                return add("mul", *operands, *operands)
            case "integer_pow", _ if parameters == (2,):
                return add("square", *operands)
            case _ if name in IDENTITIES:
                return operands[0]
        return self._new(Operation(name, operands, parameters))

    def _times_unless_zero(self, exponent: int, logarithm: int) -> int:
        """Anything to the power of 0 is 1, even if its logarithm is infinite."""
        flag, product = self._append("as_flag", exponent), self._append("mul", exponent, logarithm)
        return self._append("select_n", flag, self._constant(0.0), product)

    def _new(self, operation: Operation) -> int:
        self.operations.append(operation)
        return len(self.operations) - 1

    def _refuse(self, what: str) -> int:
        self.unsupported = self.unsupported or what
        return 0


def _has_usable_types(name: str, given: list[np.dtype | None], result: np.dtype | None) -> bool:
    if name == "select_n" and given[0] != np.bool_:
        return False
    if name == "bitcast_convert_type":
        return (*given, result) in [(np.float32, np.int32), (np.int32, np.float32)]
    if name in TAKE_INTEGERS and result in (np.int32, np.bool_) and np.bool_ not in given:
        return True
    return result in (np.float32, np.bool_) and (name in TAKE_FLAGS or np.bool_ not in given)
