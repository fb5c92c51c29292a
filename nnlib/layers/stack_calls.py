"""A `Stack`'s compiled calls: batch axes, the starting state, depth and directions."""

import math
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

import cells
from cells import RecurrentWeights
from cells.checks import (
    Unmet,
    check_shape,
    check_state,
)
from cells.masking import zero_unless
from cells.precision import wide_dtype
from cells.quantized import Quantized
from cells.transforms.sharding import batch_parallel
from cells.weights import State
from nnlib.layers.layer import as_input, check_single
from nnlib.layers.padding import live_steps
from nnlib.ops import dropout

INSPECT = "inspect"  # In place of a back end.
Stack = Any  # Its module imports this one.


@partial(jax.jit, static_argnums=7)
def run_sequences(
    layer: Stack,
    x: Array,
    state: Any,
    lengths: Any,
    mask: Any,
    reset: Any,
    key: Any,
    backend: str,
    clock: Array | None = None,
) -> tuple[Any, Any]:
    axis = int(layer.time_major)
    batch = x.shape[axis:][: x.ndim - 2]
    state = _starting_state(layer, state, batch, wide_dtype(x))
    if reset is not None:
        check_shape("reset", reset, x.shape[:-1])
        reset = reset.astype(bool)
    x, mask = live_steps(x, lengths, mask, layer._time_axis)

    def with_batch_axes(axis: int, a: Array) -> Array:
        return a.reshape(*a.shape[:axis], *batch, *a.shape[axis + 1 :])

    def as_one_batch(layer: Stack, over_time: Any, state: State, key: Any, clock: Any) -> Any:
        x, mask, reset = jax.tree.map(partial(with_one_batch_axis, axis, len(batch)), over_time)
        state = jax.tree.map(partial(with_one_batch_axis, 0, len(batch)), state)
        outputs, state = _through_layers(layer, x, state, mask, reset, key, backend, clock)
        outputs = jax.tree.map(partial(with_batch_axes, axis), outputs)
        return outputs, jax.tree.map(partial(with_batch_axes, 0), state)

    run = batch_parallel(as_one_batch, x, axis, len(batch)) if len(batch) > 1 else as_one_batch
    with jax.named_scope(type(layer).__name__):
        outputs, parts = run(layer, (x, mask, reset), layer._from_state(state), key, clock)
    return outputs, layer._to_state(parts)


def _starting_state(layer: Stack, state: Any, batch: tuple[int, ...], dtype: DTypeLike) -> Any:
    """The given state, or else the initial one, for each sequence."""
    initial = layer.initial_state(batch)
    if state is None:
        return jax.tree.map(lambda part: part.astype(dtype), initial)
    has_parts = isinstance(initial, tuple) and isinstance(state, tuple | list)
    if has_parts and len(state) == len(initial):
        state = layer._to_state(layer._from_state(tuple(state)))
    shapes = [jnp.shape(part) for part in jax.tree.leaves(state)]
    if shapes == [part.shape[-2:] for part in jax.tree.leaves(initial)]:
        state = jax.tree.map(lambda part: jnp.broadcast_to(part, (*batch, *part.shape)), state)
    check_state(state, initial)
    return state


def with_one_batch_axis(axis: int, count: int, a: Array) -> Array:
    return a.reshape(*a.shape[:axis], math.prod(a.shape[axis:][:count]), *a.shape[axis + count :])


def _through_layers(
    layer: Stack,
    x: Array,
    state: State,
    mask: Any,
    reset: Any,
    key: Any,
    backend: str,
    clock: Array | None,
) -> tuple[Any, State]:
    """The top layer's outputs, or with `INSPECT` all the `Activations`, and the last state."""

    def key_for(use: int) -> Any:
        return None if key is None else jax.random.fold_in(key, use)

    def own(index: int) -> tuple[RecurrentWeights, State, Any]:
        its_state = jax.tree.map(lambda part: part[:, index], state)
        return unwrapped(layer.weights[index]), its_state, key_for(index)

    def recur(index: int, x: Array, **more: Any) -> tuple[Any, Any]:
        weights, its_state, its_key = own(index)
        return cells.recur(
            layer.cell,
            weights,
            x,
            its_state,
            mask=mask,
            reset=reset,
            key=its_key,
            time_major=layer.time_major,
            reverse=layer.reverse or index % layer.directions == 1,
            recurrent_dropout=layer.recurrent_dropout,
            zoneout=layer.zoneout,
            remat=layer.remat,
            first_step=clock,
            **{"inspect": True} if backend == INSPECT else {"backend": backend},
            **more,
        )

    if key is not None and layer.dropout and layer.layers == 1:
        warn_of_idle_dropout(type(layer).__name__)  # `dataclasses.replace` may have set it.
    results: list[tuple[Any, State]] = []
    for first in range(0, len(layer.weights), layer.directions):
        if first and layer.dropout:
            between = key_for(len(layer.weights) + first)
            between = between if clock is None else jax.random.fold_in(between, clock)
            x = dropout(between, x, layer.dropout)
        if layer.bidirectional and backend != INSPECT:
            x, pair = recur(first, x, opposite=own(first + 1))
            results += [(None, last) for last in pair]
            continue
        results += [recur(first + direction, x) for direction in range(layer.directions)]
        hs = [found.h if backend == INSPECT else found for found, _ in results[first:]]
        x = jnp.concatenate(hs, axis=-1).astype(x.dtype)
    found, finals = zip(*results, strict=True)
    state = jax.tree.map(lambda *parts: jnp.stack(parts, axis=1), *finals)
    return found if backend == INSPECT else x, state


def warn_of_idle_dropout(name: str) -> None:
    warnings.warn(
        f"{name}'s dropout acts between layers, so it does nothing with layers=1. "
        "Use nn.dropout on its outputs, or recurrent_dropout.",
        stacklevel=5,
    )


def unwrapped(weights: RecurrentWeights) -> RecurrentWeights:
    """Leaves may be wrapped, as Flax NNX wraps them."""

    def unwrap(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {name: unwrap(each) for name, each in tree.items()}
        if isinstance(tree, tuple):
            return tuple(map(unwrap, tree))
        if isinstance(tree, Quantized):
            return Quantized(jnp.asarray(tree.values), jnp.asarray(tree.scale), tree.rows)
        return None if tree is None else jnp.asarray(tree)

    return RecurrentWeights(*unwrap(weights))


@partial(jax.jit, static_argnums=6)
def run_step(
    layer: Stack, x: Array, state: Any, mask: Any, reset: Any, key: Any, backend: str
) -> tuple[Array, Any]:
    if layer.bidirectional or layer.reverse:
        raise Unmet("a layer that runs forwards only", "one that is bidirectional or reverse")
    check_single(layer.weights[0].input, 2)
    x = as_input("x", x, layer.input_size)
    for flag_name, flag in {"mask": mask, "reset": reset}.items():
        if flag is not None:
            check_shape(flag_name, flag, x.shape[:-1])
    axis = layer._time_axis % x.ndim
    x, mask, reset = jax.tree.map(lambda a: jnp.expand_dims(a, axis), (x, mask, reset))
    varies = key is not None and layer.recurrent_dropout and (layer.zoneout or layer.dropout)
    clock = _fingerprint(x, state, mask) if varies else None
    output, state = run_sequences(layer, x, state, None, mask, reset, key, backend, clock)
    return output.squeeze(axis), state


def _fingerprint(x: Array, state: Any, mask: Array | None) -> Array:
    """A number that stands in for the step's, which no state records.

    Recurrent dropout needs the same key at each step, yet the other noise must change.
    """
    x = zero_unless(None if mask is None else mask[..., None].astype(bool), x)
    leaves = [part.astype(jnp.float32) for part in jax.tree.leaves((x, state))]
    words = [jax.lax.bitcast_convert_type(part, jnp.uint32) for part in leaves]
    return sum((part.sum(dtype=jnp.uint32) for part in words), jnp.uint32(0))
