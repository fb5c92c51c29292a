"""The expression type, tracing functions to it, and evaluating it.

JAX does the tracing, so an equation may use any `jax.numpy` function. Nodes compare by identity
and no walk recurses, so a long chain with shared parts costs only its length.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from cells.jaxprs import interpret


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    operands: ClassVar[tuple[()]] = ()


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any
    operands: ClassVar[tuple[()]] = ()


@dataclass(frozen=True, eq=False)
class Apply:
    """`function(*operands)`, where `op` and `params` are those of a JAX primitive."""

    op: str
    operands: tuple["Expr", ...] = field(repr=False)
    function: Callable[..., Any] = field(repr=False)
    params: Mapping[str, Any]
    type: Any  # The result's shape and dtype; None where there are several results.


Expr = Input | Constant | Apply


@dataclass(frozen=True)
class Traced:
    """A function's results, and the operations that it runs for their side effects."""

    results: list[Expr]
    types: list[Any]
    effects: list[Expr]


def trace(function: Callable[[dict[str, Any]], Any], inputs: Mapping[str, Any]) -> Traced:
    """Express the leaves of `function(inputs)` in the inputs, of which only the types count."""
    closed = jax.make_jaxpr(function)(dict(inputs))
    effects: list[Expr] = []
    given: list[Expr] = [*map(Constant, closed.consts), *map(Input, sorted(inputs))]
    # A function with a derivative rule stays one operation, so that it keeps its rule.
    results = interpret(closed.jaxpr, given, Constant, partial(_express, effects=effects), ["jit"])
    return Traced(results, list(closed.out_avals), effects)


def _express(equation: JaxprEqn, operands: Sequence[Expr], effects: list[Expr]) -> list[Expr]:
    types = [result.aval for result in equation.outvars]
    only_type = types[0] if len(types) == 1 else None
    bind = partial(_bind, equation)
    call = Apply(equation.primitive.name, tuple(operands), bind, equation.params, only_type)
    if equation.effects:
        effects.append(call)
    if len(types) == 1:
        return [call]
    return [Apply("result", (call,), operator.itemgetter(i), {}, t) for i, t in enumerate(types)]


def _bind(equation: JaxprEqn, *values: Any) -> Any:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    return result[0] if primitive.multiple_results and len(result) == 1 else result


def scalar_type(x: Any) -> jax.ShapeDtypeStruct:
    """The type of one entry of `x`."""
    whole = jax.typeof(x)
    return jax.ShapeDtypeStruct((), whole.dtype, weak_type=whole.weak_type)


def topological_order(*roots: Expr) -> list[Expr]:
    """Every node that the roots depend on, once, after its operands."""
    done: dict[Expr, None] = {}
    stack = list(reversed(roots))
    while stack:
        waiting = [operand for operand in stack[-1].operands if operand not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def evaluate(
    roots: Sequence[Expr],
    inputs: Mapping[str, Any],
    apply: Callable[..., Any] = lambda node, *values: node.function(*values),
) -> list[Any]:
    """The roots' values. Each operation that they need runs once, as `apply(node, *values)`."""
    values: dict[Expr, Any] = {}
    for node in topological_order(*roots):
        match node:
            case Input(name):
                values[node] = inputs[name]
            case Constant(value):
                values[node] = value
            case Apply(_, operands):
                values[node] = apply(node, *(values[operand] for operand in operands))
    return [values[root] for root in roots]


def evaluate_entries(expr: Expr, inputs: Mapping[str, Any]) -> jax.Array:
    """The scalar expression's value at each entry of the inputs, which broadcast."""

    def at_one_entry(*scalars: Any) -> jax.Array:
        return jnp.asarray(evaluate([expr], dict(zip(inputs, scalars, strict=True)))[0])

    with jax.numpy_rank_promotion("allow"):
        return jnp.vectorize(at_one_entry)(*inputs.values()) if inputs else at_one_entry()
