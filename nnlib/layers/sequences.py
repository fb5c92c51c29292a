"""Batch axes, padding and resets, for functions over time that need only one batch axis."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from cells.checks import Unmet, check_shape, describe, outline
from cells.masking import steps_that_carry_state
from cells.precision import wide_dtype
from cells.transforms.sharding import batch_parallel
from nnlib.layers.padding import as_array, check_padding, live_steps

Flags = Bool[Array, "B T"] | None
# `lengths`, `mask` and `reset`, as arrays or None.
Padding = tuple[Any, Any, Any]


def as_padding(shape: tuple[int, ...], lengths: Any, mask: Any, reset: Any) -> Padding:
    """Check the three against sequences of shape `[..., T]`."""
    reset = as_array(reset)
    if reset is not None:
        check_shape("reset", reset, shape)
    return *check_padding(shape, lengths, mask), reset


def as_state(state: PyTree, zeros: PyTree, batch: tuple[int, ...]) -> PyTree:
    """`state`, or else `zeros`, with the `batch` axes. A state without them serves every row."""
    if state is None:
        state = zeros
    elif isinstance(zeros, tuple) and isinstance(state, tuple | list) and len(state) == len(zeros):
        state = type(zeros)(*state)
    if jax.tree.structure(state) != jax.tree.structure(zeros):  # type: ignore[operator]
        raise Unmet(f"a state like {outline(zeros)}, after the batch axes", outline(state))

    def widen(part: Array, zero: Array) -> Array:
        part, shape = jnp.asarray(part), (*batch, *zero.shape)
        if part.shape not in (shape, zero.shape):
            raise Unmet(f"a state of shape {list(shape)}", describe(part))
        if not jnp.issubdtype(part.dtype, jnp.inexact) or part.dtype.itemsize < 4:
            raise Unmet("a state of float32 or wider", describe(part), TypeError)
        if jnp.iscomplexobj(part) and not jnp.iscomplexobj(zero):
            raise Unmet("a real state", describe(part), TypeError)
        return jnp.broadcast_to(part.astype(wide_dtype(part, zero)), shape)

    return jax.tree.map(widen, state, zeros)


def over_rows(
    run: Callable[[Array, PyTree, Flags, Flags, PyTree], tuple[Array, PyTree]],
    batch: tuple[int, ...],
    x: Array,
    state: PyTree,
    padding: Padding,
    others: PyTree = None,
) -> tuple[Array, PyTree]:
    """`run(x, state, live, reset, others)`, with the `batch` axes of every array made into one."""

    def as_rows(*arguments: PyTree) -> tuple[Array, PyTree]:
        x, state, (lengths, mask, reset), others = jax.tree.map(
            lambda a: a.reshape(math.prod(batch), *a.shape[len(batch) :]), arguments
        )
        by_step, live = live_steps(jax.lax.collapse(x, 2), lengths, mask)
        reset = None if reset is None else reset.astype(bool)
        results = run(by_step.reshape(x.shape), state, live, reset, others)
        return jax.tree.map(lambda a: a.reshape((*batch, *a.shape[1:])), results)

    return batch_parallel(as_rows, x, 0, len(batch))(x, state, padding, others)


def step_flags(live: Flags, reset: Flags, rank: int, reverse: bool = False) -> PyTree:
    """Which steps are live, and which carry a state, with `rank` axes."""
    carries_state = None if reset is None else steps_that_carry_state(live, reset, 1, reverse)
    return jax.tree.map(lambda a: jnp.expand_dims(a, range(2, rank)), (live, carries_state))
