"""The choices that make the XLA back end fast on each platform. None changes the result."""

from dataclasses import dataclass

import jax
import numpy as np

from cells.backends.job import Job, Target
from cells.precision import operand_dtype

CHUNK_BYTES = 2 << 20
CHUNK_ROWS = 1024
GPU_THREADS = 1 << 18  # About as many as a large GPU runs at once.
LAUNCHES_A_BLOCK, LAUNCHES_A_CHUNK = 10, 18  # About what XLA adds to those of the steps.
POINTWISE_EXTRAS = {"zoneout", "peephole", "parameters", "learn_initial_state"}


@dataclass(frozen=True)
class Tuning:
    """How a pass is laid out.

    Attributes:
        dtype: The dtype of the products' operands.
        chunk: How many steps share one input projection and one product for each gradient.
        unroll: How many steps one iteration of the compiled loop runs. It divides `chunk`.
        weights_first: Compute `(u.T @ h.T).T`, for which a CPU need not repack `u` at every step.
            One flag for the forward pass, and one for the backward.
        barriers: Mark where each forward step ends, so that XLA makes one GPU kernel of it.
        partial_sums: If not 0, a backward step is `InOneKernel`, with its product in so many parts.
        parts_in_rows: Under `vmap` this saves transposing that product's operand. But XLA then
            makes two kernels of a large step.
    """

    dtype: np.dtype
    chunk: int
    unroll: int = 1
    weights_first: tuple[bool, bool] = False, False
    barriers: bool = False
    partial_sums: int = 0
    parts_in_rows: bool = False


def tune(job: Job, target: Target) -> Tuning:
    steps, batch, width = job.steps, job.batch, job.width
    dtype = operand_dtype(job.x.dtype, target.platform)
    if target.platform in ("cuda", "rocm"):
        # A longer block takes longer to compile, but each memory adds launches to a block.
        chunk, unroll = _fewest_launches(job, min(14 + 6 * len(jax.tree.leaves(job.state[1])), 32))
        parts = _partial_sums(job)
        small = parts > 1 and batch * len(job.cell.recurrent) * width <= GPU_THREADS // 8
        return Tuning(dtype, chunk, unroll, barriers=True, partial_sums=parts, parts_in_rows=small)
    if target.platform != "cpu":
        return Tuning(dtype, *_fewest_launches(job, longest_block=8))
    if jax.export.is_symbolic_dim(batch):
        return Tuning(dtype, chunk=steps)

    # Large temporaries are page-faulted afresh on every call, but a product needs enough rows.
    rows = max(CHUNK_ROWS, CHUNK_BYTES // (job.weights.bias.size * dtype.itemsize))
    # A second chunk halves the chunk's scratch, and costs a copy of the weights' gradients.
    fewest = 2 if steps * batch >= max(4 * width, CHUNK_ROWS // 2) else 1
    chunks = min(steps, max(fewest, round(steps * batch / rows)))
    repacking_hurts = width >= 256 and batch >= 6
    # The backward pass would otherwise transpose `u`, which a few thin steps do not repay.
    transposing_hurts = width >= 512 or batch == 1
    return Tuning(
        dtype,
        chunk=-(-steps // chunks),
        weights_first=(repacking_hurts, repacking_hurts or transposing_hurts),
    )


def _fewest_launches(job: Job, longest_block: int) -> tuple[int, int]:
    """The `chunk` and `unroll` with the fewest launches, counting those of overlapping steps."""
    steps, fewest = job.steps, 2 if job.steps >= 64 else 1  # A second chunk halves its scratch.

    def launches(chunk: int, unroll: int) -> int:
        each = 4 * chunk + LAUNCHES_A_BLOCK * chunk // unroll + LAUNCHES_A_CHUNK
        return -(-steps // chunk) * each

    candidates = [
        (chunk, unroll)
        for count in range(fewest, fewest + 4)
        for unroll in range(1, longest_block + 1)
        if (chunk := -(-steps // (count * unroll)) * unroll) <= steps
    ]
    return min(candidates, key=lambda candidate: launches(*candidate))


def _partial_sums(job: Job) -> int:
    """XLA splits a long, thin product to fill the GPU, and adds the parts in another launch.

    The next step's kernel can add the parts of one that is split already.
    """
    columns = len(job.cell.recurrent) * job.width
    if not POINTWISE_EXTRAS.issuperset(job.extras) or jax.export.is_symbolic_dim(job.batch):
        return 0
    # One row's product is a reduction, into which XLA fuses the joining of the gates.
    if job.batch == 1 or job.batch * columns > GPU_THREADS:
        return 0
    return next((n for n in (16, 8, 4, 2) if columns >= 96 * n), 1)
