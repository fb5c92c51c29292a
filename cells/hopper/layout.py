"""Padding and reordering arrays for the kernels, and back.

Kernels see arrays as [time, features, batch], because wgmma wants 64 rows and few columns. Features
are ordered (block, gate, unit), with the recurrent gates first.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from cells.cell import Cell, by_gate
from cells.hopper.sizes import LANES, UNITS
from cells.job import Job


def gate_order(cell: Cell) -> list[int]:
    return sorted(range(len(cell.gates)), key=lambda j: j not in cell.recurrent)


def _pad(x: Array, axis: int, multiple: int, mode: str) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths, mode)


def _by_block(parts: Sequence[Array], mode: str) -> Array:
    """Join parts [..., H] in the order (block, part, unit), with H padded to whole blocks.

    Values are padded with copies of the last unit. A cell may be NaN at zero, and zero weights
    would not keep that from the real units.
    """
    blocks = [_pad(x, -1, UNITS, mode).reshape(*x.shape[:-1], -1, UNITS) for x in parts]
    return jnp.stack(blocks, -2).reshape(*parts[0].shape[:-1], -1)


def pack(parts: Sequence[Array], mode: str) -> Array:
    """From parts [..., B, H] to the kernels' layout."""
    return _pad(_by_block(parts, mode), -2, LANES, mode).mT


def unpack(packed: Array, count: int, like: Array) -> list[Array]:
    """The inverse of `pack`, for `count` parts whose last axes are those of `like`."""
    batch, width = like.shape
    rows = packed.mT[..., :batch, :]
    blocks = rows.reshape(*rows.shape[:-1], -1, count, UNITS)
    return [blocks[..., j, :].reshape(*rows.shape[:-1], -1)[..., :width] for j in range(count)]


def pack_recurrent(cell: Cell, job: Job) -> Array:
    columns = list(by_gate(cell.recurrent, job.weights.recurrent.astype(job.x.dtype)).values())
    return _pad(_by_block(columns, "edge"), 0, UNITS, "constant")


def pack_flags(job: Job) -> Array:
    always = jnp.ones(job.x.shape[:2], bool)
    flags = [always if flag is None else flag[..., 0] for flag in (job.live, job.keep)]
    return _pad(jnp.stack(flags, 1).astype(jnp.float32), -1, LANES, "edge")
