"""Padding a job's arrays to whole blocks and warpgroups, and back. Most sizes need no copy.

Values are padded with copies of the last unit and sequence, because a cell may be NaN at zero, and
zero weights would not keep that from the real units. Gradients are padded with zeros.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PyTree

from cells.backends.ampere.matrix import Matrix
from cells.backends.ampere.sizes import SEQUENCES, UNITS
from cells.backends.gpu.padding import pad_to_multiple
from cells.backends.job import Job
from cells.step import Vectors

Flags = tuple[Int32[Array, "T B"] | None, ...]  # `live`, `carries_state`, and zoneout's seeds.


class Constants(NamedTuple):
    """What both kernels read of a job."""

    matrix: Matrix
    vectors: Vectors
    units: Int32[Array, "1 H"]  # Each one's number.
    h_scale: Float[Array, "B H"] | None
    flags: Flags

    @classmethod
    def of(cls, job: Job, *, backward: bool) -> Self:
        def flag(x: Array) -> Array:
            return pad_sequences(x.astype(jnp.int32))[..., 0]

        return cls(
            _matrix(job, backward),
            *pad_units((job.vectors, jnp.arange(job.width, dtype=jnp.int32)[None]), job),
            pad(job.h_scale, job),
            jax.tree.map(flag, (job.live, job.carries_state, job.zoneout_seeds)),
        )


def pad_units(tree: PyTree, job: Job, mode: str = "edge") -> PyTree:
    """Of arrays `[..., parts * H]`."""

    def each(x: Array) -> Array:
        parts = x.reshape(*x.shape[:-1], -1, job.width)
        return pad_to_multiple(parts, -1, UNITS, mode).reshape(*x.shape[:-1], -1)

    return jax.tree.map(each, tree)


def pad_sequences(tree: PyTree, mode: str = "edge") -> PyTree:
    """Of arrays `[..., B, columns]`."""
    return jax.tree.map(lambda x: pad_to_multiple(x, -2, SEQUENCES, mode), tree)


def pad(tree: PyTree, job: Job, mode: str = "edge") -> PyTree:
    return pad_sequences(pad_units(tree, job, mode), mode)


def crop(tree: PyTree, job: Job) -> PyTree:
    """The inverse of `pad`."""

    def each(x: Array) -> Array:
        parts = x.reshape(*x.shape[:-1], -1, job.width + -job.width % UNITS)
        return jax.lax.collapse(parts[..., : job.batch, :, : job.width], -2)

    return jax.tree.map(each, tree)


def gates_apart(x: Array, count: int) -> Array:
    """From `[T, B, gates * H]` to `[T, B, gates, H]`."""
    return x.reshape(*x.shape[:2], count, -1)


def gates_joined(x: Array) -> Array:
    return jax.lax.collapse(x, 2)


def _matrix(job: Job, backward: bool) -> Matrix:
    """Forward, each gate's block gives a result. Backward, all of the gates sum to one."""
    heads, width = job.sizes.heads, job.width
    gates = jnp.tile(job.weights.recurrent, (heads, 1)).reshape(width, -1, width).swapaxes(0, 1)
    head = jnp.arange(width) // (width // heads)
    gates = jnp.where(head[None, :, None] == head[None, None, :], gates, 0)  # Block-diagonal.
    gates = pad_to_multiple(gates, 2, UNITS, "constant" if backward else "edge")
    gates = pad_to_multiple(gates, 1, UNITS, "constant")
    return Matrix.of(gates[None] if backward else gates.mT[:, None], job.x.dtype)
