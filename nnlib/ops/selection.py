"""Selection and layout. Where an entry is selected more than once its gradients add up."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Integer, Shaped

from cells.checks import Unmet, check_count
from nnlib.ops import checks
from nnlib.ops.dispatch import operator
from nnlib.ops.indexing import Index, Indices, align_with, take, take_aligned, with_rank

Tensor = Shaped[Array, "..."]


@operator("as given", index=checks.indexes("x", "axis"))
def pick(x: Tensor, index: Index, axis: int = -1) -> Tensor:
    """Entry `index` along `axis`, which disappears. `index` broadcasts against the other axes.

    >>> print(nn.pick(jnp.array([[1.0, 2.0], [3.0, 4.0]]), [1, 0]))
    [2. 3.]
    """
    axis = checks.check_axis(axis, x.shape)
    return take_aligned(x, align_with(x, index, axis, "index"), axis).squeeze(axis)


@operator("as given")
def pick_range(x: Tensor, start: int, stop: int, axis: int = -1) -> Tensor:
    """The non-empty slice `start:stop` along `axis`.

    >>> print(nn.pick_range(jnp.arange(5.0), 1, 3))
    [1. 2.]
    """
    size = x.shape[checks.check_axis(axis, x.shape)]
    check_count("start", start, 0, size - 1)
    check_count("stop", stop, start + 1, size)
    return lax.slice_in_dim(x, start, stop, axis=axis)


@operator("as given", index=checks.indexes("x", 0))
def pick_batch_elem(x: Shaped[Array, "b ..."], index: Integer[Array, ""] | int) -> Tensor:
    """`x[index]` for a scalar `index`.

    >>> print(nn.pick_batch_elem(jnp.array([[1.0, 2.0], [3.0, 4.0]]), 1))
    [3. 4.]
    """
    return take(x, index, 0)


@operator("as given", indices=checks.indexes("x", 0))
def pick_batch_elems(x: Shaped[Array, "b ..."], indices: Indices) -> Shaped[Array, "k ..."]:
    """`x[indices]`.

    >>> print(nn.pick_batch_elems(jnp.array([1.0, 2.0, 3.0]), [2, 2, 0]))
    [3. 3. 1.]
    """
    return take(x, indices, 0)


@operator("as given", rows=checks.indexes("x", -2))
def select_rows(x: Shaped[Array, "*#batch r c"], rows: Indices) -> Shaped[Array, "*batch k c"]:
    """`x[..., rows, :]`.

    >>> print(nn.select_rows(jnp.array([[1.0, 2.0], [3.0, 4.0]]), [1]))
    [[3. 4.]]
    """
    return take(x, rows, -2)


@operator("as given", cols=checks.indexes("x", -1))
def select_cols(x: Shaped[Array, "*#batch r c"], cols: Indices) -> Shaped[Array, "*batch r k"]:
    """`x[..., cols]`.

    >>> print(nn.select_cols(jnp.array([[1.0, 2.0, 3.0]]), [2, 0]))
    [[3. 1.]]
    """
    return take(x, cols, -1)


def reshaped(x: Array, shape: Sequence[int], order: str = "C") -> Array:
    checks.check_order(order)
    shape = checks.check_sizes("shape", shape, least=-1)
    known, unknowns = math.prod(size for size in shape if size != -1), shape.count(-1)
    if not (unknowns == 1 and known and x.size % known == 0 if unknowns else known == x.size):
        needed = f"a shape for the {x.size} elements of {x.shape}, with at most one −1"
        raise Unmet(needed, shape)
    return jnp.reshape(x, shape, order)


@operator("as given")
def reshape(x: Tensor, shape: Sequence[int], order: str = "C") -> Tensor:
    """The whole array in `shape`, where one size may be −1. `order="F"` is column-major.

    >>> print(nn.reshape(jnp.arange(4), (2, -1), order="F").tolist())
    [[0, 2], [1, 3]]
    """
    return reshaped(x, shape, order)


@operator("as given")
def transpose(x: Tensor, axes: Sequence[int] = (1, 0)) -> Tensor:
    """Permute the last `len(axes)` axes: core axis `i` of the result is core axis `axes[i]`.

    >>> nn.transpose(jnp.zeros((5, 2, 3))).shape
    (5, 3, 2)
    """
    axes = checks.check_sizes("axes", axes)
    if sorted(axes) != list(range(len(axes))):
        raise Unmet(f"axes to be a permutation of 0..{len(axes) - 1}", axes)
    batch = x.ndim - len(axes)
    if batch < 0:
        raise Unmet(f"x to have at least {len(axes)} axes", f"shape {x.shape}")
    return jnp.transpose(x, [*range(batch), *(batch + axis for axis in axes)])


def _join(xs: Sequence[Array], axis: int) -> Array:
    shapes = [x.shape for x in xs]
    highest = max(shapes, key=len)
    axis = checks.check_axis(axis, highest) + len(highest)
    xs = [with_rank(x, len(highest)) for x in xs]
    if len({x.shape[axis + 1 :] for x in xs}) > 1:
        raise Unmet(f"equal sizes after axis {axis}", f"shapes {shapes}")
    before = (x.shape[:axis] for x in xs)
    batch = checks.check_broadcast(f"the axes of {shapes} before axis {axis}", *before)
    return jnp.concatenate([jnp.broadcast_to(x, batch + x.shape[axis:]) for x in xs], axis)


@operator("as given")
def concatenate(xs: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Join along `axis` of the highest-ranked array. The axes before it broadcast.

    >>> print(nn.concatenate([jnp.array([[1], [2]]), jnp.array([7, 8])]).tolist())
    [[1, 7, 8], [2, 7, 8]]
    """
    return _join(xs, axis)


@operator("as given")
def concatenate_cols(xs: Sequence[Shaped[Array, "... _"]]) -> Shaped[Array, "*batch r c"]:
    """Set matrices side by side. A rank-1 array counts as one column.

    >>> print(nn.concatenate_cols([jnp.array([[1], [2]]), jnp.array([7, 8])]).tolist())
    [[1, 7], [2, 8]]
    """
    checks.check_shapes(
        (f"xs[{i}]", x.shape, "*#batch r _" if x.ndim > 1 else "r") for i, x in enumerate(xs)
    )
    return _join([x if x.ndim > 1 else x[:, None] for x in xs], -1)


@operator("as given")
def concatenate_to_batch(xs: Sequence[Shaped[Array, "_ ..."]]) -> Shaped[Array, "b ..."]:
    """Join along axis 0, which every array already has.

    >>> nn.concatenate_to_batch([jnp.zeros((2, 5)), jnp.zeros((1, 5))]).shape
    (3, 5)
    """
    if len({x.shape[1:] for x in xs}) > 1:
        raise Unmet("equal sizes after axis 0", f"shapes {[x.shape for x in xs]}")
    return jnp.concatenate(xs)
