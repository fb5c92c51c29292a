"""Norms, distances and losses. An array setting holds one value for each loss."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer, Num

from cells.checks import Unmet
from cells.precision import numpy_promotion
from nnlib.ops import checks, simplex
from nnlib.ops.dispatch import operator
from nnlib.ops.indexing import Index, Set, align_with, as_mask, bounded, positions, take_aligned
from nnlib.ops.numerics import magnitude, max_for_shift, positive_part, widen, with_gradient

Vector = Float[Array, "*#batch n"]
Scalar = Float[Array, "*#batch"]
Label = Integer[Array, "*#batch"] | int


@operator()
def squared_norm(x: Vector) -> Scalar:
    """`Σ x²`.

    >>> print(nn.squared_norm(jnp.array([3.0, 4.0])))
    25.0
    """
    return jnp.sum(x**2, -1)


@operator()
def l2_norm(x: Vector) -> Scalar:
    """`√Σ x²`, with gradient 0 at the zero vector.

    >>> print(nn.l2_norm(jnp.array([3.0, 4.0])))
    5.0
    """
    squares = jnp.sum(x**2, -1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


@operator()
def squared_distance(x: Vector, y: Vector) -> Scalar:
    """`Σ (x − y)²`.

    >>> print(nn.squared_distance(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0])))
    10.0
    """
    return jnp.sum((x - y) ** 2, -1)


@operator()
def l1_distance(x: Vector, y: Vector) -> Scalar:
    """`Σ |x − y|`, with gradient 0 where they are equal.

    >>> print(nn.l1_distance(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0])))
    4.0
    """
    return jnp.sum(magnitude(x - y), -1)


@operator(c=checks.positive)
def huber_distance(x: Vector, y: Vector, c: Scalar | float = 1.345) -> Scalar:
    """With `d = x − y`, the sum of `d²/2` where `|d| < c` and of `c·(|d| − c/2)` elsewhere.

    >>> print(nn.huber_distance(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0]), c=2.0))
    4.5
    """
    return jnp.sum(_huber(x - y, jnp.expand_dims(c, -1)), -1)


@jax.custom_jvp
def _huber(d: Array, c: Array) -> Array:
    size = jnp.abs(d)
    within = jnp.minimum(size, c)
    return within * (size - within / 2)


@_huber.defjvp
@numpy_promotion()
def _huber_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (d, c), (dd, dc) = primals, tangents
    return _huber(d, c), jnp.clip(d, -c, c) * dd + jnp.maximum(jnp.abs(d) - c, 0) * dc


@operator("promoted")
def binary_log_loss(x: Vector, y: Vector) -> Scalar:
    """`−Σ (y·ln x + (1 − y)·ln(1 − x))` for probabilities `x` and targets `y`.

    Below the dtype's least normal number the logarithm is flat, so the loss stays finite. An `x`
    that is no probability, such as a logit, gives NaN.

    >>> print(f"{nn.binary_log_loss(jnp.array([0.0, 1.0]), jnp.array([1.0, 1.0])):.2f}")
    87.34
    """
    tiny = float(jnp.finfo(x.dtype).tiny)
    p, target = widen(x), widen(y)
    yes, no = (
        jnp.log(with_gradient(jnp.maximum(t, tiny), jnp.where(t < tiny, tiny, t), 1))
        for t in (p, 1 - p)
    )
    # NaN if p is, which the maximum may have lost, or if rounding cannot explain its range.
    reach = 0.5 + float(jnp.finfo(x.dtype).eps) ** 0.5
    nan_or_zero = 0 * jnp.sqrt(reach - jnp.abs(lax.stop_gradient(p) - 0.5))
    return -jnp.sum(target * yes + (no - target * no) + nan_or_zero, -1).astype(x.dtype)


@operator("promoted", index=checks.indexes("x", -1))
def pickneglogsoftmax(x: Vector, index: Label) -> Scalar:
    """The cross-entropy `−log_softmax(x)[index]`. A score of −inf masks its entry.

    >>> print(f"{nn.pickneglogsoftmax(jnp.array([1e4, -jnp.inf, 1e4]), 0):.4f}")
    0.6931
    """
    _check_labels(x, index)
    label = bounded(align_with(x, index, -1, "index"), x.shape[-1])
    loss = _cross_entropy(x, label)
    return jnp.where(label[..., 0] < x.shape[-1], loss, jnp.nan).astype(x.dtype)


def _check_labels(x: Array, index: Any) -> None:
    """A stray axis of size 1, as a recurrent state has, would pair each row with every label."""
    rows, labels = x.shape[:-1], jnp.shape(index)
    crossed = checks.check_broadcast("index and the other axes of x", rows, labels)
    alike = [size for size in rows if size != 1] == [size for size in labels if size != 1]
    if alike and len(rows) != len(labels) and math.prod(crossed) > math.prod(rows):
        needed = f"one index for each row of x {x.shape}, not {crossed} pairs of them"
        raise Unmet(needed, f"shape {labels}; drop the axis of size 1, as in h[:, -1]")


def _cross_entropy_parts(x: Array, label: Array) -> tuple[Array, Array, Array]:
    top = widen(max_for_shift(x)[..., 0])
    weights = jnp.exp(x - top[..., None])
    total = jnp.sum(weights, -1)
    return jnp.log(total) - (take_aligned(x, label, -1)[..., 0] - top), weights, total


@jax.custom_jvp
def _cross_entropy(x: Array, label: Array) -> Array:
    return _cross_entropy_parts(x, label)[0]


@_cross_entropy.defjvp
@numpy_promotion()
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, label = primals
    loss, weights, total = _cross_entropy_parts(x, label)
    # Comparing positions makes the gradient one pass over the weights, in place, with no scatter.
    p = weights * (1 / total[..., None])
    return loss, jnp.sum(jnp.where(positions(x, -1) == label, p - 1, p) * tangents[0], -1)


def _hinge(x: Array, index: Any, axis: int, m: Any) -> Array:
    axis = checks.check_axis(axis, x.shape)
    checks.check_broadcast("index and m", jnp.shape(index), jnp.shape(m))
    label, margin = align_with(x, index, axis, "index"), align_with(x, m, axis, "m")
    label = bounded(label, x.shape[axis])
    terms = positive_part(x - take_aligned(x, label, axis) + margin)
    total = jnp.sum(jnp.where(positions(x, axis) == label, 0, terms), axis)
    return jnp.where(label.squeeze(axis) < x.shape[axis], total, jnp.nan)


@operator(index=checks.indexes("x", -1), m=checks.non_negative)
def hinge(x: Vector, index: Label, m: Scalar | float = 1.0) -> Scalar:
    """`Σ max(0, x[j] − x[index] + m)` over `j ≠ index`. A term at 0 gives no gradient.

    >>> print(nn.hinge(jnp.array([1.5, 0.5, 2.0]), 0))
    1.5
    """
    _check_labels(x, index)
    return _hinge(x, index, -1, m)


@operator(index=checks.indexes("x", "axis"), m=checks.non_negative)
def hinge_dim(
    x: Float[Array, "..."], index: Index, axis: int = -2, m: Float[Array, "..."] | float = 1.0
) -> Float[Array, "..."]:
    """`hinge` along `axis`, by default for each column. `index` broadcasts against the other axes.

    >>> print(nn.hinge_dim(jnp.array([[1.0, 5.0], [2.0, 2.0]]), [0, 1]))
    [2. 4.]
    """
    return _hinge(x, index, axis, m)


@operator(target_support=checks.non_empty_set)
def sparsemax_loss(x: Vector, target_support: Set) -> Scalar:
    """`Σ (p − q)·x + (Σ q² − Σ p²)/2`, for `p = sparsemax(x)` and `q` uniform on the target set.

    That set is integers `[..., k]`, or a boolean mask `[..., n]`. The gradient is `p − q`.

    >>> print(nn.sparsemax_loss(jnp.array([1.0, 1.0, -5.0]), [0]))
    0.25
    """
    inside, in_range = as_mask("target_support", target_support, x.shape[-1])
    size = jnp.sum(inside, -1, x.dtype, keepdims=True)
    loss = _sparsemax_loss(x, jnp.where(inside, 1 / size, 0))
    return jnp.where((in_range & (size > 0))[..., 0], loss, jnp.nan)


def _sparsemax_loss_parts(x: Array, q: Array) -> tuple[Array, Array]:
    p = simplex.project(x)
    # Both distributions sum to 1, so the shift is free. A masked entry of neither adds nothing.
    shifted = jnp.where(p == q, 0, x - max_for_shift(x))
    return jnp.sum((p - q) * (shifted - (p + q) / 2), -1), p - q


@jax.custom_jvp
def _sparsemax_loss(x: Array, q: Array) -> Array:
    return _sparsemax_loss_parts(x, q)[0]


@_sparsemax_loss.defjvp
@numpy_promotion()
def _sparsemax_loss_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    loss, gradient = _sparsemax_loss_parts(*primals)
    return loss, jnp.sum(gradient * tangents[0], -1)


@operator()
def pairwise_rank_loss(x: Scalar, y: Scalar, m: Scalar | float = 1.0) -> Scalar:
    """`max(0, m − x + y)`, elementwise, with gradient 0 at the kink.

    >>> print(nn.pairwise_rank_loss(jnp.array([3.0, 1.0]), jnp.array([1.0, 3.0])))
    [0. 3.]
    """
    return positive_part(y - x + m)


@operator(y=checks.non_negative)
def poisson_loss(x: Scalar, y: Num[Array, "*#batch"] | int) -> Scalar:
    """`e^x − y·x + ln y!`, elementwise, for log-rates `x` and counts `y`, which get no gradient.

    >>> print(f"{nn.poisson_loss(0.0, 2):.4f}")
    1.6931
    """
    counts = lax.stop_gradient(y)
    return jnp.exp(x) - counts * x + lax.lgamma(counts + 1)
