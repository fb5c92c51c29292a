"""Inputs and gradient control."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Shaped

from cells.checks import Unmet, naming_errors
from cells.precision import wide_dtype
from nnlib.ops import checks
from nnlib.ops.dispatch import operator
from nnlib.ops.indexing import Index, Indices, bounded, positions, take
from nnlib.ops.numerics import with_gradient
from nnlib.ops.selection import reshaped


@naming_errors
def input(
    data: Any, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None
) -> Float[Array, "..."]:
    """`data` as a floating array, reshaped row-major if `shape` is given.

    Floating data keeps its dtype unless one is given.

    >>> print(nn.input([1, 2, 3], shape=(1, 3)))
    [[1. 2. 3.]]
    """
    if dtype is None:
        leaves = jax.tree.leaves(data)
        dtype = jnp.result_type(float, *(leaf for leaf in leaves if hasattr(leaf, "dtype")))
    x = jnp.asarray(data, checks.check_floating(dtype))
    return x if shape is None else reshaped(x, shape)


def _distinct_positions(name: str, arguments: dict[str, Any]) -> None:
    size = math.prod(checks.check_sizes("shape", arguments["shape"]))
    checks.check_range(name, arguments[name], size)
    ids, counts = np.unique(arguments[name], return_counts=True)
    if ids.dtype.kind in "iu" and (counts > 1).any():
        raise Unmet(f"distinct {name}", f"{ids[counts.argmax()]} more than once")


@operator("promoted", ids=_distinct_positions)
def sparse_input(
    shape: Sequence[int],
    ids: Indices,
    values: Float[Array, " k"],
    default: Float[Array, ""] | float = 0.0,
    order: str = "C",
) -> Float[Array, "..."]:
    """`default` everywhere but flat position `ids[i]`, which holds `values[i]`.

    `ids` must be distinct. `order="F"` numbers positions column-major. An id out of range in a JAX
    array makes everything NaN.

    >>> print(nn.sparse_input((1, 4), [2, 0], [5.0, 7.0]))
    [[7. 0. 5. 0.]]
    """
    shape = checks.check_sizes("shape", shape)
    size = math.prod(shape)
    at = bounded(ids, size)
    in_range = jnp.all(at < size)
    background = jnp.full(size, jnp.where(in_range, default, jnp.nan), values.dtype)
    flat = background.at[at].set(jnp.where(in_range, values, jnp.nan), mode="drop")
    return reshaped(flat, shape, order)


@operator("as given")
def zeroes(shape: Sequence[int], dtype: DTypeLike | None = None) -> Shaped[Array, "..."]:
    """An array of zeros.

    >>> print(nn.zeroes((1, 3)))
    [[0. 0. 0.]]
    """
    return jnp.zeros(checks.check_sizes("shape", shape), dtype)


def parameter(p: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """`p` as a JAX array, with its gradient.

    >>> print(jax.grad(nn.parameter)(3.0))
    1.0
    """
    return jnp.asarray(p)


def const_parameter(p: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """`p` as a JAX array, with zero gradient.

    >>> print(jax.grad(nn.const_parameter)(3.0))
    0.0
    """
    return nobackprop(p)


def nobackprop(x: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """`x`, with zero gradient.

    >>> print(jax.grad(lambda x: x * nn.nobackprop(x))(3.0))
    3.0
    """
    return lax.stop_gradient(jnp.asarray(x))


@operator("as given", index=checks.indexes("table", 0))
def lookup(table: Float[Array, "rows ..."], index: Index) -> Float[Array, "..."]:
    """`table[index]`: `[V, *E]` and `[*I]` give `[*I, *E]`. Repeated rows' gradients add up.

    >>> print(nn.lookup(jnp.array([[1.0, 2.0], [3.0, 4.0]]), [1]))
    [[3. 4.]]
    """
    return take(table, index, 0)


@operator("as given", index=checks.indexes("table", 0))
def const_lookup(table: Float[Array, "rows ..."], index: Index) -> Float[Array, "..."]:
    """`table[index]`, with zero gradient.

    >>> print(jax.grad(nn.const_lookup)(jnp.array([1.0, 2.0]), 1))
    [0. 0.]
    """
    return take(lax.stop_gradient(table), index, 0)


@operator("as given")
def flip_gradient(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`x`, with its gradient negated.

    >>> print(jax.grad(nn.flip_gradient)(3.0))
    -1.0
    """
    return with_gradient(x, x, -1)


@operator("as given")
def scale_gradient(
    x: Float[Array, "..."], lambd: Float[Array, "..."] | float = 1.0
) -> Float[Array, "..."]:
    """`x`, exactly, with its gradient multiplied by `lambd`.

    >>> print(*jax.value_and_grad(nn.scale_gradient)(3.0, 0.5))
    3.0 0.5
    """
    checks.check_fits(x.shape, lambd=lambd)
    return with_gradient(x, x, lambd)


@operator("as given")
def argmax(
    x: Float[Array, "..."], axis: int = -1, straight_through: bool = True
) -> Float[Array, "..."]:
    """One-hot of the first maximum. The gradient passes unchanged if `straight_through`.

    >>> print(nn.argmax(jnp.array([1.0, 3.0, 3.0])))
    [0. 1. 0.]
    """
    axis = checks.check_axis(axis, x.shape)
    if not x.size:
        return x
    one_hot = (positions(x, axis) == jnp.argmax(x, axis, keepdims=True)).astype(x.dtype)
    return with_gradient(one_hot, x, 1) if straight_through else one_hot


@operator("as given")
def assign(
    x: Shaped[Array, "*#batch"], y: Shaped[Array, "*#batch"] | float
) -> Shaped[Array, "*batch"]:
    """`y` in the dtype of `x` and the joint shape of both. The values of `x` play no part.

    >>> print(nn.assign(jnp.zeros((2, 1), int), jnp.array([1.5, 2.5])).tolist())
    [[1, 2], [1, 2]]
    """
    y = jnp.asarray(y)
    if jnp.issubdtype(y.dtype, jnp.floating):
        # The gradient is summed in the dtype that is broadcast.
        y = y.astype(wide_dtype(y.dtype))
    return jnp.broadcast_to(y, jnp.broadcast_shapes(x.shape, y.shape)).astype(x.dtype)
