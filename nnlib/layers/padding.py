"""Lengths and masks: which steps of a padded batch are live."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from cells.checks import Unmet, check_shape, describe, refuse_tuple
from nnlib.ops.numerics import nan_where

# Lengths, a mask or resets, as a user gives them: an array, nested lists, or nothing.
ArrayOrList = ArrayLike | Sequence | None


class LengthError(IndexError, ValueError):
    """A length outside 0..T. Like NumPy's `AxisError`, it is a bad index and a bad value."""


def as_array(value: Any) -> Any:
    """Lists become NumPy arrays, whose contents can be checked without waiting for a device."""
    if value is None or isinstance(value, jax.Array):
        return value
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:  # A list that has passed through `jit`.
        return jnp.asarray(value)


def as_mask(mask: ArrayOrList) -> Any:
    """`as_array`, which refuses a negative entry where it can see one."""
    array = as_array(mask)
    if isinstance(array, np.ndarray) and array.dtype != bool and (array < 0).any():
        needed = "a mask that is 1 at live steps and 0 at dead ones, not an additive one"
        raise Unmet(needed, array.min())
    return array


def check_padding(
    shape: tuple[int, ...], lengths: Any, mask: Any, axis: int = -1
) -> tuple[Any, Any]:
    """`lengths` and `mask` as arrays or None, for sequences of `shape` with time along `axis`."""
    if lengths is not None and mask is not None:
        raise Unmet("lengths or mask", "both")
    lengths, mask = as_array(lengths), as_mask(mask)
    if mask is not None:
        check_shape("mask", mask, shape)
    if lengths is not None:
        batch = list(shape)
        steps = batch.pop(axis)
        if lengths.shape != tuple(batch):
            # Often it is x that is wrong, with time where the batch should be.
            layout = f"one for each sequence of {steps} steps (time is axis {axis % len(shape)})"
            raise Unmet(f"lengths of shape {batch}, {layout}", describe(lengths))
        if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise Unmet("lengths to be integers", describe(lengths), TypeError)
        is_known = isinstance(lengths, np.ndarray) and not jax.export.is_symbolic_dim(steps)
        if is_known and (bad := (lengths < 0) | (lengths > steps)).any():
            raise Unmet(f"lengths in 0..{steps}", lengths[bad][0], LengthError)
    return lengths, mask


def as_labels(labels: Any, shape: tuple[int, ...], classes: int, lengths: Any, mask: Any) -> Any:
    """Integers of `shape`. Unless something is a JAX array, the live ones must name a class."""
    refuse_tuple("labels", labels)
    check_shape("labels", labels := as_array(labels), shape)
    if labels.size and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise Unmet("labels to be integers", describe(labels), TypeError)
    if not any(isinstance(x, jax.Array) for x in (labels, lengths, mask)):
        live = mask != 0 if lengths is None else np.arange(shape[-1]) < lengths[..., None]
        if (bad := ((labels < 0) | (labels >= classes)) & live).any():
            raise Unmet(f"0 ≤ label < {classes}", labels[bad][0], IndexError)
    return labels


def live_steps(
    x: Array, lengths: Array | None, mask: Array | None, axis: int = -1
) -> tuple[Array, Array | None]:
    """`x`, and which of its steps are live, or None if all are. Time is `axis` of `x[..., 0]`.

    A JAX array cannot be checked, so an impossible length, or an additive mask, gives NaN.
    """
    if mask is not None and mask.dtype != bool:
        x = nan_where(mask[..., None] < 0, x)
    if lengths is None:
        return x, None if mask is None else mask.astype(bool)
    steps = x.shape[:-1][axis]
    lengths = jnp.expand_dims(lengths.astype(int), axis)
    impossible = (lengths < 0) | (lengths > steps)
    time = jax.lax.broadcasted_iota(int, x.shape[:-1], axis % (x.ndim - 1))
    return nan_where(impossible[..., None], x), (time < lengths) | impossible
