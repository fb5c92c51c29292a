"""Running a pointwise JAX function on a kernel's vectors, so that it is written only once."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from llvmlite import ir

from cells.native import elementary
from cells.native.host import LANES
from cells.native.language import VOID, Value, constant, define, external, where
from cells.native.views import FLAGS, VECTOR


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: external(f"llvm.{name}.v{LANES}f32", VECTOR, x)


def _integer_power(x: Value, y: int) -> Value:
    power = reduce(operator.mul, [x] * abs(y)) if y else x.like(1)
    return 1 / power if y < 0 else power


def _convert(x: Value, new_dtype: Any) -> Value:
    if (new_dtype == np.bool_) != x.is_floating:
        return x
    return x != 0 if x.is_floating else where(x, constant(1, VECTOR), 0)


RULES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg"]},
    **{name: getattr(operator, name) for name in ["lt", "le", "gt", "ge", "eq", "ne"]},
    **{name: getattr(elementary, name) for name in ["exp", "expm1", "tanh", "log", "log1p"]},
    **dict.fromkeys(["broadcast_in_dim", "copy", "stop_gradient"], lambda x: x),
    "add_any": operator.add,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": _intrinsic("fabs"),
    "sqrt": _intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / _intrinsic("sqrt")(x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "logistic": lambda x: 1 / (1 + elementary.exp(-x)),
    "max": lambda x, y: where((x > y) | (x != x), x, y),
    "min": lambda x, y: where((x < y) | (x != x), x, y),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "select_n": lambda flag, otherwise, chosen: where(flag, chosen, otherwise),
    "integer_pow": _integer_power,
    "convert_element_type": _convert,
}
PARAMETERS = {"integer_pow": ["y"], "convert_element_type": ["new_dtype"]}
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
TAKE_FLAGS = {"and", "or", "not", "select_n", "convert_element_type", "broadcast_in_dim"}


class Program:
    """`function`, traced for trees of `dtypes` in `shape`. Equal equations compare equal."""

    def __init__(self, function: Callable[..., Any], shape: tuple[int, ...], *dtypes: Any) -> None:
        arguments = jax.tree.map(lambda dtype: jax.ShapeDtypeStruct(shape, dtype), dtypes)
        self._traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._results = jax.tree.structure(shapes)
        odd = (f"a {x.dtype} result" for x in self._traced.out_avals if x.dtype != np.float32)
        self.unsupported = next(_unsupported(self._traced), None) or next(odd, None)
        self._equations = None if self.unsupported else _spell(self._traced)

    def __call__(self, *vectors: Any) -> Any:
        return jax.tree.unflatten(self._results, _evaluate(self._traced, jax.tree.leaves(vectors)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._equations == other._equations

    def __hash__(self) -> int:
        return hash(self._equations)


def _unsupported(traced: ClosedJaxpr) -> Iterator[str]:
    if any(isinstance(x, jax.core.Tracer) or np.ndim(x) for x in traced.consts):
        yield "an array from outside it"
    for equation in traced.jaxpr.eqns:
        name = equation.primitive.name
        if name in CALLS:
            yield from _unsupported(equation.params[CALLS[name]])
        elif name not in RULES:
            yield name
        elif not _has_usable_types(equation):
            yield f"{name} of {', '.join(str(x.aval.dtype) for x in equation.invars)}"


def _has_usable_types(equation: Any) -> bool:
    name, (result,) = equation.primitive.name, equation.outvars
    if name == "select_n" and equation.invars[0].aval.dtype != np.bool_:
        return False
    takes_flags = any(x.aval.dtype == np.bool_ for x in equation.invars)
    return result.aval.dtype in (np.float32, np.bool_) and (name in TAKE_FLAGS or not takes_flags)


def _evaluate(traced: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = traced.jaxpr
    given = [*map(_as_vector, traced.consts), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Value:
        return _as_vector(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name = equation.primitive.name
    if name in CALLS:
        return _evaluate(equation.params[CALLS[name]], operands)
    return [RULES[name](*operands, *(equation.params[key] for key in PARAMETERS.get(name, [])))]


def _as_vector(number: Any) -> Value:
    return constant(number, FLAGS if np.asarray(number).dtype == np.bool_ else VECTOR)


def _spell(traced: ClosedJaxpr) -> str:
    """The IR of a function that runs `traced`. It holds every constant, and no shape."""
    types = [FLAGS if x.dtype == np.bool_ else VECTOR for x in traced.in_avals]
    function = ir.Function(ir.Module(), ir.FunctionType(VOID, types), "step")
    with define(function) as arguments:
        results = [str(x.raw) for x in _evaluate(traced, arguments)]
    return f"{function}{results}"
