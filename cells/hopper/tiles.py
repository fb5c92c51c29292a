"""Tiles of 64 units by 16 sequences: shared memory, tensor cores, and the launch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from cells.hopper.sizes import LANES, UNITS

F32 = jnp.float32
Ref = Any


def tiling(dtype: Any) -> tuple[Any, ...]:
    """One swizzled row holds all lanes. Both wgmma operands must share a swizzle."""
    row_bytes = LANES * jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, LANES)), plgpu.SwizzleTransform(row_bytes)


def smem(shape: tuple[int, ...], dtype: Any) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=tiling(dtype))


def tile(j: Any) -> Any:
    return pl.ds(j * UNITS, UNITS)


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
    """`live` and `keep`, each spread over a tile."""

    def spread(j: int) -> Array:
        row = plgpu.load(ref.at[j], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
        return plgpu.layout_cast(
            lax.broadcast_in_dim(row, (UNITS, LANES), (1,)), plgpu.Layout.WGMMA
        )

    return [spread(j) > 0 for j in range(2)]


def zeros() -> Array:
    return plgpu.layout_cast(jnp.zeros((UNITS, LANES), F32), plgpu.Layout.WGMMA)


def matmul(a: Ref, b: Ref, meanwhile: Callable[[], Any]) -> tuple[list[Array], Any]:
    """The tiles of `a @ b`, and `meanwhile()`, which runs while the tensor cores work."""

    def product(accumulator: Ref) -> tuple[Array, Any]:
        plgpu.wgmma(accumulator, a, b)
        other = meanwhile()
        return accumulator[...], other

    out, other = pl.run_scoped(product, plgpu.ACC((a.shape[0], LANES), F32))
    return [out[j : j + UNITS] for j in range(0, a.shape[0], UNITS)], other


def loop_by_parity(steps: int, step: Callable[[Any, int, Any], Any], carry: Any) -> Any:
    """Run `step(t, t % 2, carry)` for each t, with the parity known at compile time."""
    carry = lax.fori_loop(0, steps // 2, lambda n, c: step(2 * n + 1, 1, step(2 * n, 0, c)), carry)
    return step(steps - 1, 0, carry) if steps % 2 else carry


def position() -> tuple[Array, Any]:
    """This block's place in its cluster, and the cluster's sequences."""
    return lax.axis_index("units"), pl.ds(lax.axis_index("batch") * LANES, LANES)


def launch(body: Any, width: int, batch: int, outputs: list[Any], scratch: list[Any]) -> Any:
    return plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(*output) for output in outputs],
        scratch_types=scratch,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        grid=(batch // LANES,),
        grid_names=("batch",),
        cluster=(width // UNITS,),
        cluster_names=("units",),
    )
