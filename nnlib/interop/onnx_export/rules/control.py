"""Calls, branches and loops."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from cells.backends.job import Target
from nnlib.interop.onnx_export.converter import (
    Converter,
    Rule,
    Unsupported,
    Value,
    check_representable,
    results_of,
    type_of,
)
from nnlib.interop.onnx_export.rules.node import node

if TYPE_CHECKING:
    from onnx import GraphProto

# The parameter that holds each call's body. Derivative rules play no part in a model.
_CALLS = {
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
# These matter only to derivatives, the compiler or the placement of arrays.
_IDENTITIES = [
    "copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint",
    "stop_gradient",
]  # fmt: skip


def _inline(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    return converter.convert(equation.params[_CALLS[equation.primitive.name]], operands)


def _platform_index(converter: Converter, equation: JaxprEqn, _: list[Value]) -> list[Value]:
    """The default branch is the one least likely to hold a kernel. Failing that, the CPU's."""
    platforms = list(equation.params["platforms"])
    on_cpu = [each for each in platforms if each is None or "cpu" in each]
    if not on_cpu:
        raise Unsupported("with neither a default branch nor one for the CPU")
    return [converter.constant(np.int32(platforms.index(None if None in on_cpu else on_cpu[0])))]


def _late_choice(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """The CPU's form without a kernel, which is a loop."""
    target = Target("cpu", exported=True)
    return converter.call(lambda *xs: equation.params["call"].function(target, *xs), *operands)


def _declared(value: Value) -> tuple[np.dtype, list[int | None]]:
    shape = [None if jax.export.is_symbolic_dim(size) else int(size) for size in value.type.shape]
    return value.type.dtype, shape


def _finish(inner: Converter, results: Sequence[Value]) -> "GraphProto":
    for each in results:
        inner.graph.output(None, each.name, *_declared(each))
    return inner.graph.finish("body")


def _cond(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    (index, *operands), branches = operands, equation.params["branches"]
    if index.constant:
        return converter.convert(branches[int(np.asarray(index.constant()))], operands)
    check_representable(equation)

    def choose(outer: Converter, first: int) -> list[Value]:
        if first == len(branches) - 1:
            return outer.convert(branches[first], operands)
        (is_first,) = outer.call(lambda index: index == first, index)
        then, otherwise = outer.nested(), outer.nested()
        bodies = {
            "then_branch": _finish(then, then.convert(branches[first], operands)),
            "else_branch": _finish(otherwise, choose(otherwise, first + 1)),
        }
        names = outer.graph.add("If", [is_first.name], len(equation.outvars), **bodies)
        return results_of(equation, names)

    return choose(converter, 0)


def _loop_body(outer: Converter, carry: list[Value]) -> tuple[Converter, str, list[Value]]:
    """A converter for a Loop's body, with the number of the step and the carried values."""
    body = outer.nested()
    step = body.graph.input(None, np.int64, [])
    body.graph.input(None, bool, [])
    return body, step, [Value(body.graph.input(None, *_declared(x)), x.type) for x in carry]


def _scan(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    check_representable(equation)
    graph, jaxpr = converter.graph, equation.params["jaxpr"]
    # JAX's versions list the groups in different ways, but what is scanned has one axis more.
    ins = zip(operands, jaxpr.in_avals, strict=True)
    steps = [(whole, part) for whole, part in ins if whole.type.ndim > part.ndim]
    outs = zip(equation.outvars, jaxpr.out_avals, strict=True)
    carried = sum(type_of(whole).ndim == part.ndim for whole, part in outs)
    first_x = len(operands) - len(steps)
    constants, carry = operands[: first_x - carried], operands[first_x - carried : first_x]

    def in_scan_order(x: Array) -> Array:
        return lax.rev(x, (0,)) if equation.params["reverse"] else x

    body, step, state = _loop_body(converter, carry)
    xs = []
    for sequence, aval in steps:
        (sequence,) = converter.call(in_scan_order, sequence)
        type = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
        xs.append(Value(body.graph.apply("Gather", sequence.name, step), type))
    results = body.convert(jaxpr, [*constants, *state, *xs])
    go_on = body.constant(np.True_)

    length = graph.apply("Squeeze", converter.sizes.vector([equation.params["length"]]))
    inputs = [length, go_on.name, *(each.name for each in carry)]
    names = graph.add("Loop", inputs, len(results), body=_finish(body, [go_on, *results]))
    results = results_of(equation, names)

    def stacked(ys: Array) -> Array:
        # A loop of no steps cannot tell the shape of one.
        return in_scan_order(node("Reshape", ys, ys.shape, like=ys, allowzero=1))

    return results[:carried] + [converter.call(stacked, each)[0] for each in results[carried:]]


def _while(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    check_representable(equation)
    test, advance = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    middle = equation.params["cond_nconsts"]
    end = middle + equation.params["body_nconsts"]
    for_test, for_advance, carry = operands[:middle], operands[middle:end], operands[end:]

    # Under `vmap` each row has its own condition, and stays as it is once that fails.
    (live,) = converter.convert(test, for_test + carry)
    body, _, (was_live, *state) = _loop_body(converter, [live, *carry])
    results = body.convert(advance, for_advance + state)
    if live.type.ndim:
        results = [
            body.call(_where_live, was_live, *pair)[0] for pair in zip(results, state, strict=True)
        ]
    results = body.convert(test, for_test + results) + results

    inputs = ["", *(each.name for each in (*converter.call(jnp.any, live), live, *carry))]
    graph = _finish(body, body.call(jnp.any, results[0]) + results)
    return results_of(equation, converter.graph.add("Loop", inputs, len(results), body=graph)[1:])


def _where_live(live: Array, new: Array, old: Array) -> Array:
    return jnp.where(lax.expand_dims(live, range(live.ndim, new.ndim)), new, old)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_CALLS, _inline),
    **dict.fromkeys(_IDENTITIES, lambda converter, equation, operands: operands),
    "cond": _cond,
    "late_choice": _late_choice,
    "platform_index": _platform_index,
    "scan": _scan,
    "while": _while,
}
