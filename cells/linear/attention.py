"""Linear attention over a sequence: a loop over chunks each way, which saves a state a chunk."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from cells.linear import chunk
from cells.linear.chunk import State, Steps
from cells.masking import zero_unless
from cells.transforms.forward_mode import with_forward_mode
from cells.transforms.sharding import vary_together

Flags = Bool[Array, "B T 1 1"] | None
Result = tuple[Float[Array, "B T heads V"], State]


def run(steps: Steps, state: State, live: Flags, carries_state: Flags) -> Result:
    """Every output, zero at dead steps, and the last state, whose dtype the arithmetic has."""
    length = steps.v.shape[1]
    if 0 in steps.v.shape or 0 in steps.k.shape:
        return jnp.zeros_like(steps.v), state
    if carries_state is not None:
        steps, state = _with_resets(steps, state, live, carries_state)
    size = chunk_size(length, steps, state)
    # A step of zeros changes nothing.
    spare = size if jax.export.is_symbolic_dim(length) else -length % size
    padding = [(0, 0), (0, spare), (0, 0), (0, 0)]
    steps, live = jax.tree.map(lambda x: jnp.pad(x, padding), (steps, live))
    attend = with_forward_mode(partial(_with_gradient, size), partial(_attend, size))
    y, state = attend(*vary_together((steps, state, live)))
    return lax.slice_in_dim(y, 0, length, axis=1), state


def chunk_size(length: int, steps: Steps, state: State) -> int:
    """A power of two, at most 64. A longer chunk is more work, but updates the state less often."""
    size = 64 if state.shape[-2] > 64 else 32
    if steps.log_decay is not None and steps.log_decay.shape[-1] != 1:
        size //= 2  # A decay for each key multiplies the work within a chunk.
    return size if jax.export.is_symbolic_dim(length) else min(size, 1 << (length - 1).bit_length())


def _with_resets(steps: Steps, state: State, live: Flags, carries: Array) -> tuple[Steps, State]:
    """A reset is a decay of zero. A state that no step reads is dropped, in case it is NaN."""
    first = jnp.argmax(jnp.ones_like(carries) if live is None else live, axis=1, keepdims=True)
    is_first = lax.broadcasted_iota(first.dtype, carries.shape, 1) == first
    state = zero_unless((carries | ~is_first).all(1, keepdims=True), state)
    log_decay = jnp.zeros_like(steps.v[..., :1]) if steps.log_decay is None else steps.log_decay
    return steps._replace(log_decay=jnp.where(carries, log_decay, -jnp.inf)), state


def _over_chunks(
    size: int,
    step: Callable[[State, PyTree, PyTree], tuple[State, PyTree, PyTree]],
    state: State,
    sequences: PyTree,
    live: Flags,
    like: PyTree,
    saved: PyTree = None,
    *,
    reverse: bool = False,
) -> tuple[State, PyTree, PyTree]:
    """Scan `state, results, to_save = step(state, chunk, saved)`, with results shaped `like`.

    Chunks of `size` steps are read and written where they lie, since `scan` would copy each array
    to put them first. Both what `step` reads and what it writes are zeroed at dead steps.
    """

    def body(carry: tuple[State, PyTree], given: tuple[Array, PyTree]) -> PyTree:
        (state, results), (start, saved) = carry, given

        def read(x: Array) -> Array:
            part = lax.dynamic_slice_in_dim(x, start, size, 1, allow_negative_indices=False)
            return part.swapaxes(1, 2)

        def write(x: Array, part: Array) -> Array:
            part = part.swapaxes(1, 2).astype(x.dtype)
            return lax.dynamic_update_slice_in_dim(x, part, start, 1, allow_negative_indices=False)

        is_live = jax.tree.map(read, live)
        parts = jax.tree.map(lambda x: read(x).astype(state.dtype), sequences)
        state, parts, to_save = step(state, zero_unless(is_live, parts), saved)
        return (state, jax.tree.map(write, results, zero_unless(is_live, parts))), to_save

    count = jax.tree.leaves(like)[0].shape[1] // size
    starts = size * jnp.arange(count, dtype=jnp.int32)
    # All of this is overwritten. Constant zeros would be allocated as soon as the program starts.
    filler = jax.tree.leaves(sequences)[-1][..., :1]
    carry = state, jax.tree.map(lambda x: jnp.broadcast_to(filler.astype(x.dtype), x.shape), like)
    (state, results), saved = lax.scan(body, carry, (starts, saved), reverse=reverse)
    return state, results, saved


def _forward_rule(size: int, steps: Steps, state: State, live: Flags) -> tuple[Result, PyTree]:
    def step(state: State, steps: Steps, _: None) -> tuple[State, Array, PyTree]:
        next_state, y, inverse = chunk.forward(state, steps)
        return next_state, y, (state, inverse)

    state, y, saved = _over_chunks(size, step, state, steps, live, steps.v)
    return (y, state), (steps, live, saved)


def _backward_rule(size: int, residuals: PyTree, cotangents: Result) -> tuple[Steps, State, None]:
    (steps, live, saved), (d_y, d_state) = residuals, cotangents

    def step(d_next: State, given: tuple[Steps, Array], saved: PyTree) -> tuple[State, Steps, None]:
        (steps, d_y), (state, inverse) = given, saved
        return *chunk.backward(state, steps, inverse, d_next, d_y), None

    d_state, d_steps, _ = _over_chunks(
        size, step, d_state, (steps, d_y), live, steps, saved, reverse=True
    )
    return d_steps, d_state, None


def _attend(size: int, steps: Steps, state: State, live: Flags) -> Result:
    return _forward_rule(size, steps, state, live)[0]


_with_gradient = jax.custom_vjp(_attend, nondiff_argnums=(0,))
_with_gradient.defvjp(_forward_rule, _backward_rule)
