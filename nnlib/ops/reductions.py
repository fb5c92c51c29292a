"""Reductions: `*_elems` of every axis by default, `*_dim` of given axes, `*_batches` of axis 0."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Num

from cells.checks import Unmet, check_count, is_integer
from cells.precision import numpy_promotion
from nnlib.ops.checks import check_axes, check_axis
from nnlib.ops.dispatch import operator
from nnlib.ops.indexing import positions
from nnlib.ops.numerics import deviation, keeping_nan, log_sum_exp, max_for_shift

Axes = int | Sequence[int]
Floats = Float[Array, "..."]
Numbers = Num[Array, "..."]


def _moment(x: Array, r: int, axis: Axes | None) -> Array:
    check_count("r", r)
    axes = check_axes(axis, x.shape)
    count = math.prod(x.shape[each] for each in axes)
    if r <= 4 or not count:
        return jnp.mean(x**r, axes)
    # A sum of high powers can overflow although their mean does not.
    return jnp.sum(x ** (r - 1) * (x / count), axes)


def _std(x: Array, axis: Axes | None) -> Array:
    axes = check_axes(axis, x.shape)
    return deviation(x, axes).squeeze(axes)


@operator()
def sum_elems(x: Numbers, axis: Axes | None = None) -> Numbers:
    """The sum over every axis, or over `axis`.

    >>> print(nn.sum_elems(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    12.0
    """
    return jnp.sum(x, check_axes(axis, x.shape))


@operator()
def sum_dim(x: Numbers, axis: Axes) -> Numbers:
    """The sum over `axis`.

    >>> print(nn.sum_dim(jnp.array([[1.0, 2.0], [3.0, 6.0]]), axis=1))
    [3. 9.]
    """
    return jnp.sum(x, check_axes(axis, x.shape))


@operator()
def sum_batches(x: Num[Array, "b ..."]) -> Numbers:
    """The sum over axis 0.

    >>> print(nn.sum_batches(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    [4. 8.]
    """
    return jnp.sum(x, 0)


@operator()
def mean_elems(x: Floats, axis: Axes | None = None) -> Floats:
    """The mean over every axis, or over `axis`.

    >>> print(nn.mean_elems(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    3.0
    """
    return jnp.mean(x, check_axes(axis, x.shape))


@operator()
def mean_dim(x: Floats, axis: Axes) -> Floats:
    """The mean over `axis`.

    >>> print(nn.mean_dim(jnp.array([[1.0, 2.0], [3.0, 6.0]]), axis=1))
    [1.5 4.5]
    """
    return jnp.mean(x, check_axes(axis, x.shape))


@operator()
def mean_batches(x: Float[Array, "b ..."]) -> Floats:
    """The mean over axis 0.

    >>> print(nn.mean_batches(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    [2. 4.]
    """
    return jnp.mean(x, 0)


@operator()
def moment_elems(x: Floats, r: int, axis: Axes | None = None) -> Floats:
    """The mean of `x^r` over every axis, or over `axis`: a raw moment, not a central one.

    >>> print(nn.moment_elems(jnp.array([[1.0, 2.0], [3.0, 6.0]]), r=2))
    12.5
    """
    return _moment(x, r, axis)


@operator()
def moment_dim(x: Floats, axis: Axes, r: int) -> Floats:
    """The mean of `x^r` over `axis`: a raw moment, not a central one.

    >>> print(nn.moment_dim(jnp.array([[1.0, 2.0], [3.0, 6.0]]), axis=1, r=2))
    [ 2.5 22.5]
    """
    return _moment(x, r, axis)


@operator()
def moment_batches(x: Float[Array, "b ..."], r: int) -> Floats:
    """The mean of `x^r` over axis 0: a raw moment, not a central one.

    >>> print(nn.moment_batches(jnp.array([[1.0, 2.0], [3.0, 6.0]]), r=2))
    [ 5. 20.]
    """
    return _moment(x, r, 0)


@operator()
def std_elems(x: Floats, axis: Axes | None = None) -> Floats:
    """`√mean((x − μ)²)` over every axis, or over `axis`, with gradient 0 where it is 0.

    >>> print(nn.std_elems(jnp.array([[1.0, 5.0], [5.0, 1.0]])))
    2.0
    """
    return _std(x, axis)


@operator()
def std_dim(x: Floats, axis: Axes) -> Floats:
    """`√mean((x − μ)²)` over `axis`, with gradient 0 where it is 0.

    >>> print(nn.std_dim(jnp.array([[1.0, 2.0], [3.0, 6.0]]), axis=1))
    [0.5 1.5]
    """
    return _std(x, axis)


@operator()
def std_batches(x: Float[Array, "b ..."]) -> Floats:
    """`√mean((x − μ)²)` over axis 0, with gradient 0 where it is 0.

    >>> print(nn.std_batches(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    [1. 2.]
    """
    return _std(x, 0)


@operator()
def sum_rows(x: Num[Array, "*#batch r c"]) -> Num[Array, "*batch c"]:
    """The rows added together.

    >>> print(nn.sum_rows(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    [4. 8.]
    """
    return jnp.sum(x, -2)


@operator()
def sum_cols(x: Num[Array, "*#batch r c"]) -> Num[Array, "*batch r"]:
    """The columns added together.

    >>> print(nn.sum_cols(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    [3. 9.]
    """
    return jnp.sum(x, -1)


@operator()
def average_cols(x: Float[Array, "*#batch r c"]) -> Float[Array, "*batch r"]:
    """The mean of the columns.

    >>> print(nn.average_cols(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    [1.5 4.5]
    """
    return jnp.mean(x, -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(reduce: Any, axis: int, x: Array) -> Array:
    if not x.shape[check_axis(axis, x.shape)]:
        raise Unmet(f"at least one entry along axis {axis}", f"shape {x.shape}")
    return keeping_nan(reduce(x, axis), x, lambda x: jnp.sum(x, axis))


@_extreme.defjvp
@numpy_promotion()
def _extreme_jvp(reduce: Any, axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    extreme, at = _extreme(reduce, axis, x), positions(x, axis)
    if is_integer(x.shape[axis]) and x.shape[axis] <= 2**24:
        at = at.astype(jnp.float32)  # Still exact, and XLA's CPU library only reduces floats.
    ties = jnp.where(x == jnp.expand_dims(extreme, axis), at, x.shape[axis])
    return extreme, jnp.sum(jnp.where(at == ties.min(axis, keepdims=True), dx, 0), axis)


@operator("promoted")
def max_dim(x: Numbers, axis: int = -1) -> Numbers:
    """The maximum along `axis`. A tie sends the whole gradient to the first.

    >>> print(jax.grad(nn.max_dim)(jnp.array([1.0, 3.0, 3.0])))
    [0. 1. 0.]
    """
    return _extreme(jnp.max, axis, x)


@operator("promoted")
def min_dim(x: Numbers, axis: int = -1) -> Numbers:
    """The minimum along `axis`. A tie sends the whole gradient to the first.

    >>> print(nn.min_dim(jnp.array([[1.0, 2.0], [3.0, 6.0]])))
    [1. 3.]
    """
    return _extreme(jnp.min, axis, x)


@operator()
def logsumexp_dim(x: Floats, axis: int = -1) -> Floats:
    """`ln Σ e^x` along `axis`. Where all are −inf it is −inf, with gradient 0.

    >>> print(f"{nn.logsumexp_dim(jnp.array([1000.0, 1000.0])):.2f}")
    1000.69
    """
    top = max_for_shift(x, check_axis(axis, x.shape))
    value, _ = log_sum_exp(top, lambda by: jnp.sum(jnp.exp(x - by), axis, keepdims=True))
    return value.squeeze(axis)


@operator()
def cumsum(x: Numbers, axis: int = -1) -> Numbers:
    """The inclusive running sum along `axis`.

    >>> print(nn.cumsum(jnp.array([1.0, 2.0, 3.0])))
    [1. 3. 6.]
    """
    return jnp.cumsum(x, check_axis(axis, x.shape))
