"""Walking a jaxpr, and adding each equation's nodes to an ONNX graph."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike
from jaxtyping import PyTree

from cells.checks import Unmet, describe
from nnlib.interop.onnx_export.graph import Graph, widened
from nnlib.interop.onnx_export.sizes import Sizes


class Unsupported(Exception):
    """A rule cannot convert this use of its primitive. The message says which use."""


@dataclass(frozen=True)
class Value:
    """An array in the graph. If it is the same in every run, `constant` computes it."""

    name: str
    type: ShapeDtypeStruct
    constant: Callable[[], ArrayLike] | None = None


Rule = Callable[["Converter", JaxprEqn, list[Value]], list[Value]]


def type_of(variable: Var | Literal) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)  # type: ignore[attr-defined]


def results_of(equation: JaxprEqn, names: Sequence[str]) -> list[Value]:
    return [Value(name, type_of(each)) for name, each in zip(names, equation.outvars, strict=True)]


def is_representable(dtype: np.dtype) -> bool:
    """Keys, complex numbers, eight-bit floats and four-bit numbers are not."""
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        return False
    return widened(dtype).kind in "biuf" and widened(dtype).isbuiltin == 1


def check_representable(equation: JaxprEqn) -> None:
    for each in map(type_of, (*equation.invars, *equation.outvars)):
        if not is_representable(each.dtype):
            raise Unsupported(f"of {describe(each)}")


@dataclass(frozen=True)
class Converter:
    graph: Graph
    sizes: Sizes
    rules: Mapping[str, Rule]
    computed_dtypes: set[np.dtype] = dataclasses.field(default_factory=set)

    def nested(self) -> "Converter":
        """A converter for a branch or a loop's body."""
        return dataclasses.replace(self, graph=Graph(self.graph))

    def constant(self, array: ArrayLike) -> Value:
        aval = jax.typeof(array)
        array = array if isinstance(array, jax.Array) else np.asarray(array, aval.dtype)
        type = ShapeDtypeStruct(aval.shape, aval.dtype)
        return Value(self.graph.store(array), type, lambda: array)

    def call(self, function: Callable[..., PyTree], *operands: Value) -> list[Value]:
        """Convert a JAX function, and return the leaves of its result."""
        types = [ShapeDtypeStruct(each.type.shape, widened(each.type.dtype)) for each in operands]
        results = self.convert(jax.make_jaxpr(function)(*types), operands)
        # The function may hold ONNX's nodes, which JAX cannot evaluate.
        return [Value(each.name, each.type) for each in results]

    def convert(self, jaxpr: ClosedJaxpr | Jaxpr, operands: Sequence[Value]) -> list[Value]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        constants = map(self.constant, getattr(jaxpr, "consts", []))
        values = dict(zip([*inner.constvars, *inner.invars], [*constants, *operands], strict=True))

        def read(variable: Var | Literal) -> Value:
            if isinstance(variable, Literal):
                return self.constant(np.asarray(variable.val, type_of(variable).dtype))
            return values[variable]

        for equation in inner.eqns:
            results = self._convert(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, inner.outvars))

    def _convert(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        """Constants are computed only where needed, so that a weight is not stored twice."""
        name, fold = equation.primitive.name, _constant_folder(equation, operands)
        types = list(map(type_of, equation.outvars))
        self.computed_dtypes.update(each.dtype for each in types)
        try:
            if name not in self.rules:
                raise Unsupported
            results = self.rules[name](self, equation, operands)
        except Unsupported as unsupported:
            if fold is None:
                raise _unsupported_error(equation, unsupported) from None
            return list(map(self.constant, fold()))
        return [
            Value(result.name, type, result.constant or fold and _item(fold, index))
            for index, (result, type) in enumerate(zip(results, types, strict=True))
        ]


def _constant_folder(
    equation: JaxprEqn, operands: list[Value]
) -> Callable[[], list[ArrayLike]] | None:
    """What computes the equation's results, if they are the same in every run."""
    getters = [each.constant for each in operands if each.constant]
    if len(getters) < len(operands) or equation.effects or _is_symbolic(equation):
        return None

    @functools.cache
    def fold() -> list[ArrayLike]:
        results = equation.primitive.bind(*(get() for get in getters), **equation.params)
        return results if equation.primitive.multiple_results else [results]

    return fold


def _is_symbolic(equation: JaxprEqn) -> bool:
    """Whether a symbolic size reaches the results: by their shapes, a parameter, or a body."""
    sizes = [size for each in equation.outvars for size in type_of(each).shape]
    sizes += jax.tree.leaves(dict(equation.params))
    inner = (each for body in jaxprs_in_params(equation.params) for each in body.eqns)
    return any(map(jax.export.is_symbolic_dim, sizes)) or any(map(_is_symbolic, inner))


def _item(fold: Callable[[], list[ArrayLike]], index: int) -> Callable[[], ArrayLike]:
    return lambda: fold()[index]


def _unsupported_error(equation: JaxprEqn, unsupported: Unsupported) -> Unmet:
    name = equation.primitive.name
    got = " ".join([f"JAX's {name!r}", *unsupported.args])
    if place := source_info_util.summarize(equation.source_info):
        got += f", at {place}"
    if name.startswith("random_"):
        got += ". Random numbers cannot be exported: turn dropout off with key=None"
    return Unmet("operations that it can write in ONNX", got, NotImplementedError)
