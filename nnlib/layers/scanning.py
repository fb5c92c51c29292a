"""Any step function over time, with the layers' padding and resets.

A dead step's results are dropped, but its derivatives are still multiplied by zero, and zero times
infinity is NaN. So a dead step repeats its row's first live step, which has to be finite anyway.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, PyTree

from cells.checks import Unmet, is_key, naming_errors, outline
from cells.masking import select, steps_that_carry_state
from cells.transforms.remat import segment_count
from cells.transforms.sharding import vary_together, with_rows_like
from nnlib.layers.padding import live_steps
from nnlib.layers.sequences import Padding, as_padding
from nnlib.layers.traced import trace
from nnlib.ops.numerics import nan_where

State = TypeVar("State")
Step = Callable[[PyTree, State], tuple[PyTree, State]]
Loop = Callable[[Callable[[State, PyTree], tuple[State, PyTree]], State, PyTree], PyTree]


@naming_errors
def scan(
    step: Step[State],
    state: State,
    x: PyTree[ArrayLike],
    *,
    lengths: ArrayLike | list[int] | None = None,
    mask: ArrayLike | list[list[int]] | None = None,
    reset: ArrayLike | list[list[int]] | None = None,
    reverse: bool = False,
    remat: bool = False,
) -> tuple[PyTree[Array], State]:
    """Run `output, state = step(x[:, t], state)` over time; return all outputs and the last state.

    Each array of `x` and of the outputs is `[B, T, ...]`, and each of the state `[B, ...]`. `step`
    must treat each row on its own.

    Args:
        lengths: `[B]`, in 0..T. Later steps are dead: they keep the state and output zero, and
            what `x` holds there reaches no value and no gradient.
        mask: `[B, T]`, nonzero at live steps, in place of `lengths`. It may have holes.
        reset: `[B, T]`, nonzero at the first step of each separate sequence in a row. Each of
            those starts from `state`.
        reverse: Run from the last live step to the first.
        remat: Scratch memory for a gradient grows as √T, for one more forward pass.

    >>> def add(x, total):
    ...     return total + x, total + x
    >>> x = jnp.array([[1.0, 2.0, 3.0, jnp.nan]])
    >>> print(*scan(add, jnp.zeros(1), x, lengths=[3], reset=[[0, 0, 1, 0]]))
    [[1. 3. 3. 0.]] [3.]
    """
    x, state = jax.tree.map(_as_strongly_typed, (x, state))
    shape = _check_sequences(x, state)
    for leaf in jax.tree.leaves((x, state)):
        x, state = with_rows_like(leaf, (x, state))
    given = state, x, as_padding(shape, lengths, mask, reset)
    step = partial(_checked, step, shape[0])
    # An eager call reuses the loop that an earlier one compiled for the same equations.
    if 0 not in shape and _is_concrete(given) and not jax.config.values["jax_disable_jit"]:
        one_step = jax.eval_shape(partial(jax.tree.map, lambda a: a[:, 0]), x)
        if _is_concrete(traced := trace(step, one_step, state)[0]):
            return _compiled(traced, *given, bool(reverse), bool(remat))
    return _scan(step, *given, reverse, remat)


def _is_concrete(tree: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _scan(
    step: Step[State], state: State, x: PyTree, padding: Padding, reverse: bool, remat: bool
) -> tuple[PyTree, State]:
    shape, (lengths, mask, reset) = jax.tree.leaves(x)[0].shape[:2], padding
    loop = partial(_in_segments if remat else lax.scan, reverse=reverse)
    if 0 in shape:
        return _run(partial(lax.scan, reverse=reverse), step, state, x, None, None)

    alarm, live = live_steps(jnp.zeros((*shape, 1), jnp.float32), lengths, mask)
    carries_state = None
    if reset is not None:
        carries_state = steps_that_carry_state(live, jnp.asarray(reset, bool), 1, reverse)
    state, x, *_ = vary_together((state, x, live, carries_state))
    if live is None:
        return _run(loop, step, state, x, None, carries_state)

    any_live, first_x, start = _first_live_steps(live, x, state, reverse)
    bad = jnp.isnan(alarm).any((1, 2))
    carries_state = live if carries_state is None else live & carries_state

    @jax.jit  # So that it is traced once.
    def run() -> tuple[PyTree, State]:
        filled = _by_row(live, x, first_x)
        outputs, last = _run(loop, step, start, filled, live, carries_state, reset is not None)
        zeros, kept = jax.tree.map(partial(_nan_in_rows, bad), (_zeros(outputs), state))
        valid = live & ~bad[:, None]
        return _by_row(valid, outputs, zeros), _by_row(valid.any(1), last, kept)

    return lax.cond(any_live, run, lambda: (_zeros(run.eval_shape()[0]), state))


_compiled = jax.jit(_scan, static_argnums=(4, 5))


def _run(
    loop: Loop[State],
    step: Step[State],
    start: State,
    x: PyTree,
    live: Array | None,
    carries_state: Array | None,
    has_resets: bool = True,
) -> tuple[PyTree, State]:
    """The loop itself. Outputs at dead steps are left as `step` made them."""
    # Only a reset can give it a gradient, and summing zeros at each step would take time.
    restart = start if has_resets else lax.stop_gradient(start)

    def advance(state: State, inputs: PyTree) -> tuple[State, PyTree]:
        x, live, carries_state = inputs
        output, new_state = step(x, _by_row(carries_state, state, restart))
        return _by_row(live, new_state, state), output

    state, outputs = loop(advance, start, _swap_batch_and_time((x, live, carries_state)))
    return _swap_batch_and_time(outputs), state


def _in_segments(
    advance: Callable[[State, PyTree], tuple[State, PyTree]],
    state: State,
    inputs: PyTree,
    reverse: bool,
) -> tuple[State, PyTree]:
    """`lax.scan`, whose gradient keeps only the state before each segment, and reruns the rest."""
    steps, run = jax.tree.leaves(inputs)[0].shape[0], partial(lax.scan, advance, reverse=reverse)
    if jax.export.is_symbolic_dim(steps):
        return run(state, inputs)
    count = segment_count(steps)
    even = steps - steps % count

    def segments(state: State) -> tuple[State, PyTree]:
        parts = jax.tree.map(lambda a: a[:even].reshape(count, even // count, *a.shape[1:]), inputs)
        state, outputs = lax.scan(jax.checkpoint(run), state, parts, reverse=reverse)
        return state, jax.tree.map(lambda a: lax.collapse(a, 0, 2), outputs)

    def remainder(state: State) -> tuple[State, PyTree]:
        return run(state, jax.tree.map(lambda a: a[even:], inputs))

    if even == steps:
        return segments(state)
    outputs = {}
    for part in (remainder, segments) if reverse else (segments, remainder):
        state, outputs[part] = part(state)
    return state, jax.tree.map(lambda *a: jnp.concatenate(a), outputs[segments], outputs[remainder])


def _first_live_steps(
    live: Bool[Array, "B T"], x: PyTree, state: State, reverse: bool
) -> tuple[Bool[Array, ""], PyTree, State]:
    """Whether any step is live, and the `x` and the state of each row's first live step.

    A row that has no live step borrows another row's.
    """
    first = live.shape[1] - 1 - live[:, ::-1].argmax(1) if reverse else live.argmax(1)

    def at_first(a: Array) -> Array:
        return jnp.take_along_axis(a, lax.expand_dims(first, range(1, a.ndim)), 1, mode="clip")

    has_live, first_x = live.any(1), jax.tree.map(at_first, lax.stop_gradient(x))
    rows, structure = jax.tree.flatten((first_x, state))
    # Any key serves as well as another, and keys cannot be summed.
    any_live, spare = _first_row(has_live, [lax.stop_gradient(a) for a in rows if not is_key(a)])
    spare = [a if is_key(a) else spare.pop(0) for a in rows]
    first_x, state = _by_row(has_live, (first_x, state), jax.tree.unflatten(structure, spare))
    return any_live, first_x, state


@custom_vmap
def _first_row(flags: Bool[Array, "*B"], arrays: list[Array]) -> tuple[Array, list[Array]]:
    """Whether any row is flagged, and the first such row of each array.

    Under `shard_map` all devices agree: one that skipped the loop would leave the others waiting
    for its share of a gradient. A sum, unlike an index, moves only one row between them.
    """
    varying = jax.typeof(flags).manual_axis_type.varying  # Empty wherever it is not checked.
    devices = tuple(sorted(varying or jax.sharding.get_abstract_mesh().manual_axes))
    numbers = jnp.arange(flags.size, dtype=jnp.int32).reshape(flags.shape)
    if devices:
        numbers += lax.axis_index(devices) * flags.size
    none = jnp.int32(jnp.iinfo(jnp.int32).max)
    first = jnp.where(flags, numbers, none).min()
    first = lax.pmin(first, devices) if devices else first

    def pick(a: Array) -> Array:
        row = _by_row(numbers == first, a, _zeros(a)).sum(tuple(range(flags.ndim)), a.dtype)
        return lax.psum(row, devices).astype(a.dtype) if devices else row

    return first != none, list(map(pick, arrays))


@_first_row.def_vmap
def _first_row_of_all_members(
    size: int, is_mapped: list[PyTree], *arguments: PyTree
) -> tuple[PyTree, PyTree]:
    """One answer for all, since `cond` on a mapped flag would copy the weights for each member."""
    mapped = jax.tree.map(
        lambda a, is_mapped: a if is_mapped else lax.broadcast(a, (size,)), [*arguments], is_mapped
    )
    results = _first_row(*mapped)
    return results, jax.tree.map(lambda _: False, results)


def _by_row(flags: Array | None, chosen: State, otherwise: PyTree) -> State:
    """`select`, where `flags` have the leading axes of each array."""
    if flags is None:
        return chosen

    # Else a gradient would store the flags, at every step, broadcast to the array's size.
    @partial(jax.checkpoint, prevent_cse=False)
    def choose(flags: Array, a: Array, b: Array) -> Array:
        return select(_spread(flags, a), a, b)

    return jax.tree.map(partial(choose, flags), chosen, otherwise)


def _nan_in_rows(bad: Bool[Array, " B"], a: Array) -> Array:
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return a
    return nan_where(_spread(bad, a), a)


def _spread(flags: Array, like: Array) -> Array:
    """`flags` of the leading axes, with the whole shape and the sharding of `like`."""
    flags = with_rows_like(like, lax.expand_dims(flags, range(flags.ndim, like.ndim)))
    return flags | jnp.zeros_like(like, bool)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def _swap_batch_and_time(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: jnp.swapaxes(a, 0, 1), tree)


def _as_strongly_typed(leaf: ArrayLike) -> Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _check_sequences(x: PyTree, state: PyTree) -> tuple[int, ...]:
    """`(B, T)`."""
    shapes = {a.shape[:2] for a in jax.tree.leaves(x)}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
        raise Unmet("x to be arrays of shape [B, T, ...], with one B and one T", outline(x))
    _check_batch_first("the state", state, shape[0])
    return shape


def _check_batch_first(name: str, tree: PyTree, batch: int) -> None:
    if any(a.shape[:1] != (batch,) for a in jax.tree.leaves(tree)):
        raise Unmet(f"{name} to be arrays of shape [{batch}, ...], batch first", outline(tree))


def _checked(step: Step[State], batch: int, x: PyTree, state: State) -> tuple[PyTree, State]:
    results = step(x, state)
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise Unmet("step to return (output, state)", outline(results), TypeError)
    output, new_state = jax.tree.map(_as_strongly_typed, results)
    got, needed = (
        (jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)])
        for tree in (new_state, state)
    )
    if got != needed:
        like = f"a state like the given {outline(state)}"
        raise Unmet(f"step to return (output, state), with {like}", outline(results))
    _check_batch_first("each step's output", output, batch)
    return output, new_state
