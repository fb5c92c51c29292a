"""Tiles of 64 units by 8 sequences, in a warpgroup's registers.

In memory the sequences come first, as in all of a job's arrays. A thread holds neighbouring units
of one sequence, so it reads them together.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, PyTree

from cells.backends.ampere.sizes import SEQUENCES, UNITS
from cells.backends.gpu.launching import Ref, span
from cells.backends.timeline import Index

TILE = plgpu.Layout.WGMMA_TRANSPOSED
# Inside `pmap` or `shard_map`, an axis of the user's with the same name would be read instead.
GROUP_AXIS, BLOCK_AXIS = "nnlib.ampere.warpgroup", "nnlib.ampere.block"


def load(ref: Ref, layout: object = TILE) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, tile: Array) -> None:
    tile = as_tile(tile.astype(ref.dtype))
    if jax.__version_info__ < (0, 12):
        ref[...] = tile
    else:  # An assignment must now fill whole sectors, and 8 half-precision units do not.
        plgpu.store(ref, tile, optimized=False)


def as_tile(x: Array) -> Array:
    """Constants have a layout of their own, which neither memory nor a loop's carry takes."""
    return plgpu.layout_cast(x, TILE)


def spread(vector: Array, axis: int) -> Array:
    """A tile from one number for each unit (axis 0), or for each sequence (axis 1)."""
    return as_tile(lax.broadcast_in_dim(vector, (UNITS, SEQUENCES), (axis,)))


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


class Place:
    """This warpgroup's units and this block's sequences, in arrays in global memory."""

    def __init__(self) -> None:
        self._units = span(lax.axis_index(GROUP_AXIS), UNITS)
        self._sequences = span(lax.axis_index(BLOCK_AXIS), SEQUENCES)

    def read(self, refs: PyTree, *t: Index) -> PyTree:
        """A tile of each array `[B, H]`, or at step `t` of each array `[T, B, H]`."""
        return jax.tree.map(lambda ref: load(self._tile(ref, t)), refs)

    def write(self, refs: PyTree, tiles: PyTree, *t: Index) -> None:
        jax.tree.map(lambda ref, tile: store(self._tile(ref, t), tile), refs, tiles)

    def read_gates(self, ref: Ref, t: Index) -> list[Array]:
        """A tile for each gate of an array `[T, B, gates, H]`. One address serves them all."""
        tiles = load(self._gates(ref, t))
        return [tiles[j] for j in range(len(tiles))]

    def write_gates(self, ref: Ref, tiles: list[Array], t: Index) -> None:
        store(
            self._gates(ref, t),
            jnp.concatenate([as_tile(tile).reshape(1, *tile.shape) for tile in tiles]),
        )

    def read_units(self, refs: PyTree) -> PyTree:
        """A tile of each array `[1, H]`."""
        at = 0, self._units
        return jax.tree.map(lambda ref: spread(load(ref.at[at], TILE.reduce(1)), 0), refs)

    def read_sequences(self, refs: PyTree, t: Index) -> PyTree:
        """Step `t` of each array `[T, B]`, still to be `spread`."""
        return jax.tree.map(lambda ref: load(ref.at[t, self._sequences], TILE.reduce(0)), refs)

    def _tile(self, ref: Ref, t: tuple[Index, ...]) -> Ref:
        return transposed(ref.at[(*t, self._sequences, self._units)])

    def _gates(self, ref: Ref, t: Index) -> Ref:
        return ref.at[t, self._sequences, :, self._units].transpose((1, 2, 0))
