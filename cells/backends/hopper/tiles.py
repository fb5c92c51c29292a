"""Tiles of 64 units by 16 sequences: shared memory, tensor cores, and the launch."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from cells.backends.gpu import launching
from cells.backends.gpu.launching import Ref as Ref
from cells.backends.gpu.launching import span
from cells.backends.hopper.sizes import SEQUENCES, UNITS
from cells.backends.timeline import Index
from cells.cell import Cell

F32 = jnp.float32
Tree = TypeVar("Tree")
# Inside `pmap` or `shard_map`, an axis of the user's with the same name would be read instead.
BLOCK_AXIS, CLUSTER_AXIS = "nnlib.hopper.block", "nnlib.hopper.cluster"


def tiling(dtype: DTypeLike) -> tuple[object, ...]:
    """One swizzled row holds all sequences. Both wgmma operands must share a swizzle."""
    row_bytes = SEQUENCES * jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, SEQUENCES)), plgpu.SwizzleTransform(row_bytes)


def smem(shape: tuple[int, ...], dtype: DTypeLike) -> pl.MemoryRef:
    return plgpu.SMEM(shape, dtype, transforms=tiling(dtype))


def tile(j: Index) -> pl.Slice | slice:
    return span(j, UNITS)


def read(ref: Ref, optimized: bool = True) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=optimized).astype(F32)


def write(value: Array, staging: Ref, target: Ref) -> None:
    """Store one tile, once every earlier store has finished with the staging buffers."""
    plgpu.wait_smem_to_gmem(0)
    staging[...] = value
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, target)
    plgpu.wait_smem_to_gmem(0)


def read_flags(ref: Ref) -> list[Array]:
    """`live` and `carries_state`, each spread over a tile."""

    def spread(j: int) -> Array:
        row = plgpu.load(ref.at[j], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
        return plgpu.layout_cast(
            lax.broadcast_in_dim(row, (UNITS, SEQUENCES), (1,)), plgpu.Layout.WGMMA
        )

    return [spread(j) > 0 for j in range(2)]


def zeros() -> Array:
    return plgpu.layout_cast(jnp.zeros((UNITS, SEQUENCES), F32), plgpu.Layout.WGMMA)


def matmul(a: Ref, b: Ref, meanwhile: Callable[[], Tree]) -> tuple[list[Array], Tree]:
    """The tiles of `a @ b`, and `meanwhile()`, which runs while the tensor cores work."""

    def product(accumulator: Ref) -> tuple[Array, Tree]:
        plgpu.wgmma(accumulator, a, b)
        other = meanwhile()
        return accumulator[...], other

    out, other = pl.run_scoped(product, plgpu.ACC((a.shape[0], SEQUENCES), F32))
    return [out[j : j + UNITS] for j in range(0, a.shape[0], UNITS)], other


def loop_by_parity(steps: int, step: Callable[[Index, int, Tree], Tree], carry: Tree) -> Tree:
    """Run `step(t, t % 2, carry)` for each t, with the parity known at compile time."""
    carry = lax.fori_loop(0, steps // 2, lambda n, c: step(2 * n + 1, 1, step(2 * n, 0, c)), carry)
    return step(steps - 1, 0, carry) if steps % 2 else carry


def position() -> tuple[Array, pl.Slice | slice]:
    """This block's place in its cluster, and the cluster's sequences."""
    return lax.axis_index(BLOCK_AXIS), span(lax.axis_index(CLUSTER_AXIS), SEQUENCES)


def launch(
    body: Callable[..., None],
    cell: Cell,
    width: int,
    batch: int,
    outputs: Sequence[tuple[tuple[int, ...], DTypeLike]],
    scratch: Sequence[object],
) -> Callable[..., list[Array]]:
    return launching.launch(
        body,
        [jax.ShapeDtypeStruct(*output) for output in outputs],
        scratch,
        approximate=cell.tolerates_rounded_gates,
        grid=(batch // SEQUENCES,),
        grid_names=(CLUSTER_AXIS,),
        cluster=(width // UNITS,),
        cluster_names=(BLOCK_AXIS,),
    )
