"""The pointwise operations that a kernel can run, and others written in terms of them."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, PyTree

from cells.jaxprs import interpret

Tree = TypeVar("Tree")
Rules = dict[str, Callable[..., Array]]

# Mosaic GPU lowers these in every version of JAX that the kernels support.
BUILT_IN = frozenset(
    {"abs", "add", "clamp", "div", "max", "min", "mul", "neg", "round", "sign", "sub"}
    | {"atan2", "cos", "erf", "exp", "exp2", "log", "logistic", "sin", "tanh"}
    | {"integer_pow", "rsqrt", "sqrt", "square"}
    | {"eq", "ge", "gt", "le", "lt", "ne", "and", "not", "or", "xor", "select_n"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical"}
    | {"bitcast_convert_type", "broadcast_in_dim", "convert_element_type", "jit"}
)


def _integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    return lax.integer_pow(x, y) if y > 1 else x if y else jnp.ones_like(x)


def _log1p(x: Array) -> Array:
    """The quotient undoes the rounding of `1 + x`."""
    rounded = 1 + x
    corrected = jnp.where(x > 1, 1, x / (rounded - 1)) * jnp.log(rounded)
    return jnp.where(rounded == 1, x, corrected)


def _floor(x: Array) -> Array:
    nearest = jnp.round(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _pow(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, jnp.asarray(y, x.dtype))
    is_whole, is_even = jnp.round(y) == y, jnp.round(y / 2) == y / 2
    size = jnp.exp(y * jnp.log(jnp.abs(x)))
    power = jnp.where((x + 1 / x < 0) & is_whole & ~is_even, -size, size)  # -0 is negative too.
    power = jnp.where((x < 0) & (x > -jnp.inf) & ~is_whole, jnp.nan, power)
    return jnp.where((y == 0) | (x == 1), 1, power)


REWRITTEN: Rules = {
    "add_any": lax.add,
    "ceil": lambda x: -_floor(-x),
    "copy": lambda x: x,
    "erfc": lambda x, **_: 1 - lax.erf(x),  # Its error is absolute, which suits a GELU.
    "expm1": lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "floor": _floor,
    "fmuladd": lambda a, b, c: a * b + c,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": lambda x, **_: _log1p(x),
    "one_minus_square": lambda x: 1 - x * x,
    "polynomial": lambda x, *rising, **_: reduce(lambda y, a: y * x + a, rising[::-1]),
    "pow": _pow,
    "stop_gradient": lambda x: x,
}


def rewritten(function: Callable[[], Tree], rules: Rules = REWRITTEN) -> Tree:
    """`function()`, with its calls inlined and the operations that have `rules` replaced."""
    return rewrite(function, rules=rules)()


def rewrite(function: Callable, *examples: PyTree, rules: Rules = REWRITTEN) -> Callable:
    """The same for later, on arguments like `examples`. It is a pytree of what it closes over."""
    traced, types = jax.make_jaxpr(function, return_shape=True)(*examples)

    def apply(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        primitive, parameters = equation.primitive, dict(equation.params)
        if "accuracy" in parameters:  # Mosaic refuses it. The launch decides how exact to be.
            parameters["accuracy"] = None
        results: PyTree = rules.get(primitive.name, primitive.bind)(*operands, **parameters)
        return results if primitive.multiple_results else [results]

    def run(*inputs: PyTree) -> PyTree:
        results = interpret(traced.jaxpr, jax.tree.leaves(inputs), jnp.asarray, apply)
        return jax.tree.unflatten(jax.tree.structure(types), results)

    return jax.tree_util.Partial(run, list(traced.consts))
