"""ONNX's operators as JAX functions, so that a rule can be written with `jnp` around them.

Such a rule takes the primitive's operands, its parameters as keywords, and `out`, the type of its
first result. It sees float32 in place of half precision. It must not use its own primitive.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.extend.core import JaxprEqn, Primitive
from jaxtyping import Array, PyTree

from nnlib.interop.onnx_export.converter import (
    Converter,
    Rule,
    Value,
    check_representable,
    results_of,
    type_of,
)
from nnlib.interop.onnx_export.graph import element_type, widened
from nnlib.interop.onnx_export.sizes import Shape

Like = Array | ShapeDtypeStruct
Functions = dict[str, Callable[..., PyTree]]

_node_p = Primitive("onnx_node")
_node_p.multiple_results = True
_node_p.def_abstract_eval(lambda *operands, avals, **_: avals)


def nodes(
    operator: str, *inputs: Array | Shape | str, like: Sequence[Like], **attributes: object
) -> list[Array]:
    """The results of one node, which are typed as `like` says.

    An input may also be a tuple of sizes, which is passed as an int64 vector, or the name of a
    value in the graph. An attribute that is a list must be given as a tuple.
    """
    return _node_p.bind(
        *(each for each in inputs if isinstance(each, jax.Array)),
        operator=operator,
        inputs=tuple(None if isinstance(each, jax.Array) else each for each in inputs),
        attributes=tuple(attributes.items()),
        avals=tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in like),
    )


def node(operator: str, *inputs: Array | Shape, like: Like, **attributes: object) -> Array:
    return nodes(operator, *inputs, like=[like], **attributes)[0]


def shaped(x: Like, shape: Shape) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, x.dtype)


def cast(x: Array, like: Like) -> Array:
    """ONNX's own cast. It also makes JAX's integers of the int64 that some operators give."""
    return node("Cast", x, like=like, to=element_type(like.dtype))


def where(condition: Array, x: Array | float, y: Array | float) -> Array:
    """`jnp.where`, without first copying each operand to the result's shape."""
    dtype = jnp.result_type(x, y)
    if dtype.kind == "b":  # ONNX Runtime cannot select among these.
        return (condition & x) | (~condition & y)
    x, y = jnp.asarray(x, dtype), jnp.asarray(y, dtype)
    shape = jnp.broadcast_shapes(condition.shape, x.shape, y.shape)
    return node("Where", condition, x, y, like=shaped(x, shape))


def is_floating(x: Like) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def as_number(x: Array) -> Array:
    """ONNX neither orders nor reduces booleans."""
    return x.astype(jnp.int32) if x.dtype == bool else x


def as_rule(function: Callable[..., PyTree]) -> Rule:
    def rule(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        check_representable(equation)
        first = type_of(equation.outvars[0])
        params = {**equation.params, "out": ShapeDtypeStruct(first.shape, widened(first.dtype))}
        return converter.call(lambda *arrays: function(*arrays, **params), *operands)

    return rule


def _add_node(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    params, arrays = equation.params, iter(operands)

    def name(given: Shape | str | None) -> str:
        if given is None:
            return next(arrays).name
        return given if isinstance(given, str) else converter.sizes.vector(given)

    inputs, attributes = list(map(name, params["inputs"])), dict(params["attributes"])
    names = converter.graph.add(params["operator"], inputs, len(equation.outvars), **attributes)
    return results_of(equation, names)


RULES = {_node_p.name: _add_node}
