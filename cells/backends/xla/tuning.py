"""The choices that make the XLA back end fast on each platform. None changes the result."""

from dataclasses import dataclass

import jax
import numpy as np

from cells.backends.job import Job, Target
from cells.precision import operand_dtype

CHUNK_BYTES = 2 << 20
CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Tuning:
    """
    Attributes:
        dtype: The dtype of the products' operands.
        chunk: How many steps share one input projection and one product for each gradient.
        unroll: How many steps one iteration of the compiled loop runs.
        weights_first: Compute `(u.T @ h.T).T`, for which a CPU need not repack `u` at every step.
            One flag for the forward pass, and one for the backward.
    """

    dtype: np.dtype
    chunk: int
    unroll: int = 1
    weights_first: tuple[bool, bool] = False, False


def tune(job: Job, target: Target) -> Tuning:
    steps, batch, width = job.steps, job.batch, job.width
    dtype = operand_dtype(job.x.dtype, target.platform)
    if target.platform != "cpu":
        # Launches dominate, so make few large products and let XLA fuse across steps.
        return Tuning(dtype, chunk=steps, unroll=8)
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
