"""A `Stack`'s compiled calls: batch axes, the starting state, depth and directions."""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

import cells
from cells import Cell, RecurrentWeights
from cells.checks import Unmet, check_shape
from cells.masking import zero_unless
from cells.precision import wide_dtype
from cells.quantized import Quantized
from cells.transforms.sharding import batch_parallel
from cells.weights import State
from nnlib.layers.layer import as_input, check_single
from nnlib.layers.padding import live_steps
from nnlib.layers.sequences import Flags, Padding, as_state, merge_batch, split_batch
from nnlib.ops import dropout

INSPECT = "inspect"  # In place of a back end.
Stack = Any  # Its module imports this one.


@partial(jax.jit, static_argnums=5)
def run_sequences(
    layer: Stack,
    x: Array,
    state: PyTree,
    padding: Padding,
    key: Array | None,
    backend: str,
    clock: Array | None = None,
) -> tuple[PyTree, PyTree]:
    """A call's results. `clock` stands for the first step's number, and varies the noise."""
    axis, (lengths, mask, reset) = int(layer.time_major), padding
    batch = x.shape[axis:][: x.ndim - 2]
    initial = jax.tree.map(lambda part: part.astype(wide_dtype(x)), layer.initial_state())
    state = layer._from_state(as_state(state, initial, batch))
    x, live = live_steps(x, lengths, mask, layer._time_axis)
    reset = None if reset is None else reset.astype(bool)

    def as_one_batch(layer: Stack, over_time: PyTree, state: State, *noise: Array | None) -> PyTree:
        (x, live, reset), state = merge_batch(over_time, batch, axis), merge_batch(state, batch)
        outputs, state = _through_layers(layer, x, state, live, reset, backend, *noise)
        return split_batch(outputs, batch, axis), split_batch(state, batch)

    run = batch_parallel(as_one_batch, x, axis, len(batch)) if len(batch) > 1 else as_one_batch
    with jax.named_scope(type(layer).__name__):
        outputs, state = run(layer, (x, live, reset), state, key, clock)
    return outputs, layer._to_state(state)


def _through_layers(
    layer: Stack,
    x: Array,
    state: State,
    live: Flags,
    reset: Flags,
    backend: str,
    key: Array | None,
    clock: Array | None,
) -> tuple[PyTree, State]:
    """The top layer's outputs, or with `INSPECT` all the `Activations`, and the last state."""

    def key_for(use: int) -> Any:
        return None if key is None else jax.random.fold_in(key, use)

    def own(index: int) -> tuple[Cell, RecurrentWeights, State, Array | None]:
        its_state = jax.tree.map(lambda part: part[:, index], state)
        return *layer._cell_and_weights(index, x.dtype), its_state, key_for(index)

    def recur(index: int, x: Array, **more: Any) -> tuple[PyTree, PyTree]:
        cell, weights, its_state, its_key = own(index)
        return cells.recur(
            cell,
            weights,
            x,
            its_state,
            mask=live,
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
    results: list[tuple[PyTree, State]] = []
    for first in range(0, len(layer.weights), layer.directions):
        if first and layer.dropout:
            between = key_for(len(layer.weights) + first)
            between = between if clock is None else jax.random.fold_in(between, clock)
            x = dropout(between, x, layer.dropout)
        if layer.bidirectional and backend != INSPECT:
            x, pair = recur(first, x, opposite=own(first + 1)[1:])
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
    """With plain arrays as leaves, where Flax NNX has wrapped them in `Param`s."""

    def unwrap(tree: PyTree) -> PyTree:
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
    layer: Stack,
    x: Array,
    state: PyTree,
    mask: Array | None,
    reset: Array | None,
    key: Array | None,
    backend: str,
) -> tuple[Array, PyTree]:
    """A sequence of one step. Its checks are inside `jit`, so that only the first call pays."""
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
    # Only a CPU has been shown to gain on one step. The plain scan is right on any target.
    if backend == "auto" and jax.default_backend() != "cpu":
        backend = "reference"
    output, state = run_sequences(layer, x, state, (None, mask, reset), key, backend, clock)
    return output.squeeze(axis), state


def _fingerprint(x: Array, state: PyTree, mask: Array | None) -> Array:
    """A number that stands in for the step's, which no state records.

    Recurrent dropout needs the same key at each step, yet the other noise must change.
    """
    x = zero_unless(None if mask is None else mask[..., None].astype(bool), x)
    leaves = [part.astype(jnp.float32) for part in jax.tree.leaves((x, state))]
    words = [jax.lax.bitcast_convert_type(part, jnp.uint32) for part in leaves]
    return sum((part.sum(dtype=jnp.uint32) for part in words), jnp.uint32(0))
