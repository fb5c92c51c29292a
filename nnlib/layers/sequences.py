"""A call's batch axes, state and padding, made ready for code that knows only one batch axis."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from cells.checks import Unmet, check_shape, describe, outline
from cells.masking import steps_that_carry_state
from cells.precision import wide_dtype
from cells.transforms.sharding import batch_parallel
from nnlib.layers.padding import ArrayOrList, as_array, check_padding, live_steps

Batch = tuple[int, ...]  # The sizes of the batch axes.
Flags = Bool[Array, "B T"] | None
Padding = tuple[Array | None, Array | None, Array | None]  # `lengths`, `mask` and `reset`.


def as_padding(
    shape: tuple[int, ...],
    lengths: ArrayOrList,
    mask: ArrayOrList,
    reset: ArrayOrList,
    axis: int = -1,
) -> Padding:
    """Check the three against sequences of `shape`, with time along `axis`."""
    resets = as_array(reset)
    if resets is not None:
        check_shape("reset", resets, shape)
    return *check_padding(shape, lengths, mask, axis), resets


def as_batch(batch_size: int | Sequence[int] | None) -> Batch:
    if batch_size is None:
        return ()
    return tuple(batch_size) if isinstance(batch_size, Sequence) else (batch_size,)


def as_state(state: PyTree, initial: PyTree, batch: Batch) -> PyTree:
    """`state`, or else one sequence's `initial` state, with the `batch` axes.

    A state without those axes serves every sequence.
    """

    def with_batch(like: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*batch, *like.shape), like.dtype)

    def widen(part: Array, like: Array) -> Array:
        part, shape = jnp.asarray(part), with_batch(like).shape
        if part.shape not in (shape, like.shape):
            is_swapped = part.ndim == 3 and part.swapaxes(0, 1).shape == shape
            advice = "; the batch comes first, so swap the first two axes" * is_swapped
            raise Unmet(f"a state of shape {list(shape)}", describe(part) + advice)
        if not jnp.issubdtype(part.dtype, jnp.inexact) or part.dtype.itemsize < 4:
            raise Unmet("a state of float32 or wider", describe(part), TypeError)
        if jnp.iscomplexobj(part) and not jnp.iscomplexobj(like):
            raise Unmet("a real state", describe(part), TypeError)
        return jnp.broadcast_to(part.astype(wide_dtype(part, like)), shape)

    state = initial if state is None else state
    if (
        isinstance(initial, tuple)
        and isinstance(state, tuple | list)
        and len(state) == len(initial)
    ):
        state = getattr(initial, "_make", tuple)(state)  # Any sequence serves for a named tuple.
    if jax.tree.structure(state) != jax.tree.structure(initial):  # type: ignore[operator]
        raise Unmet(f"a state like {outline(jax.tree.map(with_batch, initial))}", outline(state))
    return jax.tree.map(widen, state, initial)


def merge_batch(tree: PyTree, batch: Batch, axis: int = 0) -> PyTree:
    """Make one axis of each array's `batch` axes, which start at `axis`."""
    size, end = math.prod(batch), axis + len(batch)
    return jax.tree.map(lambda a: a.reshape(*a.shape[:axis], size, *a.shape[end:]), tree)


def split_batch(tree: PyTree, batch: Batch, axis: int = 0) -> PyTree:
    """The inverse of `merge_batch`."""
    return jax.tree.map(lambda a: a.reshape((*a.shape[:axis], *batch, *a.shape[axis + 1 :])), tree)


def over_rows(
    run: Callable[[Array, PyTree, Flags, Flags, PyTree], tuple[Array, PyTree]],
    batch: Batch,
    x: Array,
    state: PyTree,
    padding: Padding,
    others: PyTree = None,
) -> tuple[Array, PyTree]:
    """`run(x, state, live, reset, others)`, with the `batch` axes of every array made into one."""

    def as_rows(*arguments: PyTree) -> tuple[Array, PyTree]:
        x, state, (lengths, mask, reset), others = merge_batch(arguments, batch)
        by_step, live = live_steps(jax.lax.collapse(x, 2), lengths, mask)
        reset = None if reset is None else reset.astype(bool)
        return split_batch(run(by_step.reshape(x.shape), state, live, reset, others), batch)

    return batch_parallel(as_rows, x, 0, len(batch))(x, state, padding, others)


def step_flags(live: Flags, reset: Flags, rank: int, reverse: bool = False) -> PyTree:
    """Which steps are live, and which carry a state, with `rank` axes."""
    carries_state = None if reset is None else steps_that_carry_state(live, reset, 1, reverse)
    return jax.tree.map(lambda a: jnp.expand_dims(a, range(2, rank)), (live, carries_state))
