"""The recurrent product, on tensor cores, with the matrix in registers.

Each warpgroup holds the matrix's rows for its own units, and needs every unit of the other operand,
which goes round through shared memory. Every lane arrives at the barriers, so they also order the
warps within a warpgroup. Steps use two buffers in turn, and no warp can pass the next step's
barrier while another still reads this step's buffer.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from cells.backends.ampere.matrix import Matrix, scale_for
from cells.backends.ampere.sizes import SEQUENCES, UNITS
from cells.backends.ampere.tiles import GROUP_AXIS, as_tile, load, spread, store, transposed
from cells.backends.gpu.launching import Ref, span

SKEW = 8  # Unused entries at the end of a row, which put each sequence in other banks.
CHUNK = 16  # Units whose magnitudes are read at once.
# A thread gets the same sequence as in a tile, and every warp gets all of the units.
WHOLE = plgpu.Layout.TILED(
    plgpu.Tiling(((CHUNK, 8), (CHUNK // 4, 2), (CHUNK // 4, 1))),
    warp_dims=(plgpu.Replicated(4),),
    lane_dims=(-6, -3, -5),
    vector_dim=-2,
)


class Shared(NamedTuple):
    operand: Ref
    magnitudes: Ref
    barrier: Ref

    @classmethod
    def for_matrix(cls, matrix: Matrix) -> Self:
        _, parts, width, _ = matrix.blocks.shape
        return cls(
            plgpu.SMEM((2, SEQUENCES, parts * width + SKEW), matrix.blocks.dtype),
            plgpu.SMEM((SEQUENCES, width + SKEW), jnp.bfloat16),
            plgpu.Barrier(num_arrivals=width // UNITS),
        )


def synchronise(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


class Product:
    """`results[i] = sum over j of matrix.blocks[i, j] @ tiles[j]`."""

    def __init__(self, matrix: Matrix, shared: Shared) -> None:
        results, parts, self._width, _ = matrix.blocks.shape
        self._shared, self._group = shared, lax.axis_index(GROUP_AXIS)
        self._scale = None if matrix.scale is None else matrix.scale[0]
        layout, units = plgpu.Layout.MMA_LHS(matrix.blocks.dtype), span(self._group, UNITS)
        self._blocks = [
            [load(matrix.blocks.at[i, j, units], layout) for j in range(parts)]
            for i in range(results)
        ]

    def __call__(
        self, parity: int, tiles: list[Array], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Array]:
        """`parity` is the step's. `meanwhile` is work to be issued between the multiplications."""
        if self._scale is None:
            return self._multiply(parity, tiles, meanwhile)
        scale, inverse = (spread(x, 1) for x in scale_for(self._largest(tiles)))
        results = self._multiply(parity, [tile * inverse for tile in tiles], meanwhile)
        return [result * (scale * self._scale) for result in results]

    def _largest(self, tiles: list[Array]) -> Array:
        """Each sequence's largest magnitude, to eight bits.

        Mosaic's own reduction across warps gives all warpgroups the same scratch, so they race.
        """
        magnitudes = self._shared.magnitudes
        own = reduce(jnp.maximum, map(jnp.abs, tiles))
        store(transposed(magnitudes.at[:, span(self._group, UNITS)]), own)
        synchronise(self._shared.barrier)
        chunks = (magnitudes.at[:, span(k, CHUNK)] for k in range(self._width // CHUNK))
        largest = reduce(jnp.maximum, (load(transposed(chunk), WHOLE) for chunk in chunks))
        return largest.astype(jnp.float32).max(0)

    def _multiply(
        self, parity: int, tiles: list[Array], meanwhile: Callable[[], None]
    ) -> list[Array]:
        operand, width = self._shared.operand.at[parity], self._width
        for j, tile in enumerate(tiles):
            store(transposed(operand.at[:, pl.ds(j * width + self._group * UNITS, UNITS)]), tile)
        synchronise(self._shared.barrier)
        layout = plgpu.Layout.MMA_RHS(operand.dtype)
        parts = [load(transposed(operand.at[:, span(j, width)]), layout) for j in range(len(tiles))]
        meanwhile()
        zero = jnp.zeros((UNITS, SEQUENCES), jnp.float32)
        zero = plgpu.layout_cast(zero, plgpu.Layout.MMA_ACC(operand.dtype))
        # Separate sums let the tensor cores work on several at once.
        shares = [
            [plgpu.mma(zero, *pair) for pair in zip(row, parts, strict=True)]
            for row in self._blocks
        ]
        return [as_tile(reduce(jnp.add, row)) for row in shares]
