"""Padding and reordering arrays for the kernels, and back.

Kernels see arrays as [time, features, batch], because wgmma wants 64 rows and few columns. Features
are ordered (block, gate, unit), with the recurrent gates first. Where nothing needs padding,
`unpack` and `pack` only reshape and transpose, so XLA cancels the two around what is saved.
"""

import jax.numpy as jnp
from jaxtyping import Array

from cells.backends.gpu.padding import pad_to_multiple
from cells.backends.hopper.sizes import SEQUENCES, UNITS
from cells.backends.job import Job
from cells.cell import Cell, by_gate, join


def gate_order(cell: Cell) -> list[int]:
    return sorted(range(len(cell.gates)), key=lambda j: j not in cell.recurrent)


def to_gate_order(cell: Cell, gates: Array) -> Array:
    """From gates side by side in the cell's order to the same in the kernels'."""
    return _reorder(gates, list(range(len(cell.gates))), gate_order(cell))


def from_gate_order(cell: Cell, gates: Array) -> Array:
    return _reorder(gates, gate_order(cell), list(range(len(cell.gates))))


def _reorder(gates: Array, old: list[int], new: list[int]) -> Array:
    return gates if old == new else join([by_gate(old, gates)[j] for j in new])


def _by_block(x: Array, width: int, mode: str) -> Array:
    """From parts [..., parts * H] to the order (block, part, unit), with H padded to whole blocks.

    Values are padded with copies of the last unit. A cell may be NaN at zero, and zero weights
    would not keep that from the real units.
    """
    parts = pad_to_multiple(x.reshape(*x.shape[:-1], -1, width), -1, UNITS, mode)
    return parts.reshape(*parts.shape[:-1], -1, UNITS).swapaxes(-2, -3).reshape(*x.shape[:-1], -1)


def pack(x: Array, job: Job, mode: str) -> Array:
    """From [..., B, parts * H] to the kernels' layout."""
    return pad_to_multiple(_by_block(x, job.width, mode), -2, SEQUENCES, mode).mT


def unpack(packed: Array, job: Job) -> Array:
    """The inverse of `pack`."""
    rows, blocks = packed.mT[..., : job.batch, :], -(-job.width // UNITS)
    parts = rows.reshape(*rows.shape[:-1], blocks, -1, UNITS).swapaxes(-2, -3)
    return parts.reshape(*parts.shape[:-2], -1)[..., : job.width].reshape(*rows.shape[:-1], -1)


def pack_recurrent(job: Job) -> Array:
    columns = _by_block(job.weights.recurrent.astype(job.x.dtype), job.width, "edge")
    return pad_to_multiple(columns, 0, UNITS, "constant")


def pack_flags(job: Job) -> Array:
    always = jnp.ones(job.x.shape[:2], bool)
    flags = [always if flag is None else flag[..., 0] for flag in (job.live, job.carries_state)]
    return pad_to_multiple(jnp.stack(flags, 1).astype(jnp.float32), -1, SEQUENCES, "edge")
