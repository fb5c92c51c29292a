"""What `vmap` does to a pass.

Over inputs it becomes a larger batch, so that no weight gradient is built for each example, and a
back end is tuned to the true size. Otherwise every array gains a leading axis of members, such as
the models of an ensemble. That axis has size 1 in an array that the members share.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from cells.backends.job import OVER_TIME, Job


def mapped_size(arrays: Sequence[Array], axes: Sequence[int | None]) -> int:
    """How many members there are, from the arguments of a batching rule."""
    return next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)


def can_fold(axes: Job) -> bool:
    """Whether members, mapped along `axes`, can be rows of one batch."""
    return not jax.tree.leaves(axes.weights)


def fold(job: Job, axes: Job, size: int, depth: int) -> Job:
    """One job whose batch holds those of all `size` members. It has `depth` leading axes."""

    def merge(name: str, batch_axis: int) -> PyTree:
        def each(x: Array, axis: int | None) -> Array:
            if axis is None:
                x, axis = jnp.broadcast_to(x, (size, *x.shape)), 0
            target = depth + batch_axis
            return lax.collapse(jnp.moveaxis(x, axis, target), target, target + 2)

        return jax.tree.map(each, getattr(job, name), getattr(axes, name))

    batch_axes = dict.fromkeys(OVER_TIME, job.time.batch_axis)
    batch_axes |= {"state": 0, "h_scale": 0}
    return replace(job, **{name: merge(name, axis) for name, axis in batch_axes.items()})


def unfold(x: Array, axis: int, size: int) -> Array:
    """Split a folded batch `axis` into its `size` members and their own batches."""
    return x.reshape(*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :])


def with_member_axis(x: Array, axis: int | None) -> Array:
    return jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)


def members(tree: PyTree, depth: int) -> tuple[int, ...]:
    """The sizes of the `depth` leading axes."""
    return jnp.broadcast_shapes(*(x.shape[:depth] for x in jax.tree.leaves(tree)))


def over_members(function: Callable[..., PyTree], depth: int, *arguments: PyTree) -> PyTree:
    """Apply `function` to each member."""
    if not depth:
        return function(*arguments)
    (size,), (leaves, tree) = members(arguments, 1), jax.tree.flatten(arguments)
    axes = [0 if x.shape[0] == size else None for x in leaves]
    leaves = [x.squeeze(0) if axis is None else x for x, axis in zip(leaves, axes, strict=True)]

    def each(leaves: list[Array]) -> PyTree:
        return over_members(function, depth - 1, *jax.tree.unflatten(tree, leaves))

    return jax.vmap(each, (axes,))(leaves)


def sum_over_sharing_members(gradient: Array, array: Array) -> Array:
    """The gradient of an `array` that members share, from one `gradient` for each member."""
    shared = [axis for axis, size in enumerate(array.shape) if size != gradient.shape[axis]]
    return gradient.sum(shared, keepdims=True) if shared else gradient
