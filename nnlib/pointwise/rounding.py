"""Arithmetic that XLA must round one operation at a time, as NumPy does.

Left alone, XLA contracts `a * b + c`, regroups constants, divides by multiplying with a
reciprocal and carries half-precision values in float32. So each operand is XOR-ed with a zero
that the compiler cannot see. No rewrite reaches across that, yet the loop stays fused.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from nnlib.pointwise.expressions import Apply


def opaque_zero() -> Array:
    """The barrier hides this zero from XLA's folding, and the sort, never fused, from LLVM's."""
    return lax.sort(lax.optimization_barrier(np.array([1, 0], np.uint32)))[0]


@jax.custom_jvp
def fence(x: Array, zero: Array) -> Array:
    """`x`, forced through its own bit pattern."""
    word = _bits(x)
    return lax.bitcast_convert_type(word ^ zero.astype(word.dtype), x.dtype)


fence.defjvp(lambda primals, tangents: (fence(*primals), tangents[0]))


def seal(x: Array, zero: Array) -> Array:
    """`x`, fenced from whatever uses it, in a form that is cheap to store.

    JAX 0.10 recomputes a value that ends in a fence in each of its readers, and for that copies
    donated state. It does not if the value ends in a product of two arrays, here with ones.
    """
    return fence(x, zero) * _with_dependency(jnp.ones_like(x), _bits(x), zero)


def after(x: Array, earlier: Array) -> Array:
    """`x`, which XLA cannot compute until it has the scalar `earlier`."""
    return _with_dependency(x, _bits(earlier), opaque_zero())


def apply_rounded(dtype: DTypeLike, zero: Array, node: Apply, *values: Any) -> Array:
    """One operation on arrays, with its floating operands and result rounded to `dtype`."""
    arrays = [jnp.asarray(value) for value in values]
    operands = [fence(x.astype(dtype), zero) if is_floating(x) else x for x in arrays]
    if is_floating(node.type):
        match node.op:
            case "add" | "sub" | "mul" | "neg":
                return getattr(operator, node.op)(*operands)
            case "div" | "sqrt":
                op: Callable[..., Array] = _divide if node.op == "div" else _sqrt
                if dtype == np.float64:
                    return op(*operands, zero)
                return _rounded_on_gpus_too(op, operands, zero)
    result = jnp.vectorize(node.function)(*_as_traced(node, operands))
    return result.astype(dtype) if is_floating(result) else result


def is_floating(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _rounded_on_gpus_too(op: Callable[..., Array], operands: list[Array], zero: Array) -> Array:
    """A GPU's float32 division and square root may be off in the last place."""
    wide = partial(_through_float64, op)
    return lax.platform_dependent(
        operands, zero, cuda=wide, rocm=wide, default=lambda xs, zero: op(*xs, zero)
    )


def _as_traced(node: Apply, operands: list[Array]) -> list[Array]:
    """A NumPy constant can widen part of an equation, whose operations then expect that dtype."""
    traced = [
        operand.type.dtype if isinstance(operand, Apply) else getattr(operand, "value", x)
        for operand, x in zip(node.operands, operands, strict=True)
    ]
    return [x.astype(jnp.result_type(like)) for x, like in zip(operands, traced, strict=True)]


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def _with_dependency(x: Array, word: Array, zero: Array) -> Array:
    """`x`, though the compiler must assume that `word` changes it."""
    return fence(x, word & zero.astype(word.dtype))


def _divide(a: Array, b: Array, zero: Array) -> Array:
    # XLA divides by a broadcast through its reciprocal, so `b` must seem to vary: with the
    # numerator, which covers vmap, and with the position, which covers a broadcast numerator.
    a, b = jnp.broadcast_arrays(a, b)
    word = _bits(a)
    return a / _with_dependency(b, word ^ lax.iota(word.dtype, a.size).reshape(a.shape), zero)


def _sqrt(x: Array, zero: Array) -> Array:
    return jnp.sqrt(x)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _through_float64(op: Callable[..., Array], operands: list[Array], zero: Array) -> Array:
    # Each step down keeps under half of the digits, so rounding twice does no harm.
    with jax.enable_x64(True):
        wide = op(*(fence(x.astype(np.float64), zero) for x in operands), zero)
        return fence(wide, zero).astype(np.float32).astype(operands[0].dtype)


@_through_float64.defjvp
def _plain_slope(op: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    operands, zero = primals
    _, slope = jax.jvp(lambda xs: op(*xs, zero), (operands,), (tangents[0],))
    return _through_float64(op, operands, zero), slope
