"""Copying tiles straight into the shared memory of a cluster's other blocks.

Two barriers are used in turn, so that a fast block cannot run a step ahead.
`plgpu.async_store_smem` is no substitute: it costs about 0.75 µs for each peer, and JAX 0.11.2
applies an index into a barrier array twice.
"""

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array

from cells.backends.hopper.sizes import SEQUENCES, UNITS
from cells.backends.hopper.tiles import Ref, tiling
from cells.backends.timeline import Index

MAILBOX = plgpu.SMEM((4,), jnp.int32)
THREADS = 128
_SCALAR = plgpu.Layout.WG_SPLAT(())
_CLUSTER_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"


def open_mailbox(mailbox: Ref) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def emit(_: mgpu.LaunchContext, mailbox: ir.Value) -> None:
        mgpu.BarrierRef.initialize(mgpu.memref_slice(mailbox, slice(0, 2)), arrival_count=THREADS)
        utils.inline_ptx("fence.mbarrier_init.release.cluster;" + _CLUSTER_SYNC)

    emit(mailbox)


def close_mailbox() -> None:
    """No block may exit while a copy still reads its memory."""

    @plgpu.inline_mgpu()
    def emit(_: mgpu.LaunchContext) -> None:
        utils.inline_ptx(_CLUSTER_SYNC)

    emit()


def send(source: Ref, target: Ref, mailbox: Ref, parity: int, peer: Array) -> None:
    """Copy one committed tile into `target` of block `peer`."""
    ref, size = plgpu.RefType(tiling(source.dtype)), UNITS * SEQUENCES * source.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(ref, ref, plgpu.RefType(), _SCALAR))
    def emit(
        _: mgpu.LaunchContext,
        source: ir.Value,
        target: ir.Value,
        mailbox: ir.Value,
        peer: mgpu.FragmentedArray,
    ) -> None:
        i32 = ir.IntegerType.get_signless(32)
        with utils.when(utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP)):
            utils.inline_ptx(
                "{ .reg .b32 to, bar; mapa.shared::cluster.u32 to, $1, $3;"
                " mapa.shared::cluster.u32 bar, $2, $3;"
                "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
                f" [to], [$0], {size}, [bar + {8 * parity}]; }}",
                *(llvm.ptrtoint(i32, utils.memref_ptr(r)) for r in (source, target, mailbox)),
                peer.registers.item(),
            )

    emit(source, target, mailbox, peer)


def receive(mailbox: Ref, t: Index, parity: int, tiles: int, dtype: np.dtype) -> None:
    """Wait until step t's `tiles` have arrived."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR))
    def emit(_: mgpu.LaunchContext, mailbox: ir.Value, phase: mgpu.FragmentedArray) -> None:
        i1, i32 = (ir.IntegerType.get_signless(n) for n in (1, 32))
        barrier = mgpu.BarrierRef(utils.memref_ptr(mailbox), mgpu.c(parity, i32), None, 1)
        barrier.arrive_expect_tx(tiles * UNITS * SEQUENCES * dtype.itemsize // THREADS)
        barrier.wait_parity(arith.trunci(i1, phase.registers.item()))

    emit(mailbox, jnp.int32(t) >> 1)
