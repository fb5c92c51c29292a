"""How the kernels divide a job among threads. No choice changes more than the rounding."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from cells.backends.job import Job, Target
from cells.quantized import is_quantized

CHUNK_ROWS, ROWS_FOR_WIDE_WEIGHTS = 192, 512
ROWS_A_READ, READS_TO_REPAY_PACKING = 8, 32  # A product reads the weights once for so many rows.
NARROWEST_FOR_BFLOAT16 = 128  # Below this, rounding the operands costs more than it saves.
SMALL_WEIGHTS = 1 << 17  # This many floats fit in a core's own cache.
WIDE_WEIGHTS = 3 << 19  # From about 440 units, in an LSTM.

# Costs, in the time of a multiply-add.
GATE_COST, ROW_COST = 32, 1_000  # Of one unit's gate, and of visiting one step of one row.
READING_COST = 3  # Of fetching a weight for the first time.
WAKING_COST = 400_000  # What a thread must have to do, to be worth waking.
WAITING_COST = 32_000  # Of each thread's part in the waits of one step.


@dataclass(frozen=True)
class Tuning:
    """
    Attributes:
        threads: The most that may work on the job.
        groups: How many parts of the batch run without waiting for each other. Each has its own
            copy of the weights' gradients. With one, threads share the columns of each product.
        chunk: How many live steps share one input projection and one product for each gradient.
        numbers: What the products' operands are rounded to: "float32", "bfloat16" or "int8".
        in_place: The matrices that the forward pass reads too seldom to repay packing them.
    """

    threads: int
    groups: int
    chunk: int
    numbers: str = "float32"
    in_place: tuple[str, ...] = ()

    @property
    def by_columns(self) -> bool:
        return self.groups == 1 and self.threads > 1


def usable_cores() -> int:
    """The fewest that the machine, this process's affinity and a container's CPU quota allow."""
    import loky

    return loky.cpu_count()


def threads_for(multiply_adds: int, columns: int) -> int:
    """For products that threads share by columns. Each gets at least one vector of them."""
    from cells.backends.native.host import LANES

    return max(1, min(usable_cores(), multiply_adds // WAKING_COST, columns // LANES))


def tune(job: Job, target: Target) -> Tuning:
    steps, batch, width = job.steps, job.batch, job.width
    count, weights = steps * batch, sum(matrix.size for matrix in _matrices(job))
    step_cost = batch * (weights + GATE_COST * job.weights.bias.size + ROW_COST)
    threads = min(usable_cores(), (steps * step_cost + READING_COST * weights) // WAKING_COST)
    # The groups' copies of the gradients should not outweigh what is saved of the steps.
    steps_a_copy = min(width, 64) if weights <= SMALL_WEIGHTS else width
    by_rows = max(1, min(threads, batch, count // steps_a_copy))
    by_columns = min(threads, width // 16, math.isqrt(step_cost // WAITING_COST))
    numbers = _numbers(job)
    # A gradient's sum of pairs is half as long, and its result is as costly to read and write.
    rows = CHUNK_ROWS * (2 if numbers == "bfloat16" else 1)
    # Each chunk reads all the weights, and reads and writes their gradients.
    chunk = min(count, max(rows, ROWS_FOR_WIDE_WEIGHTS * (weights > WIDE_WEIGHTS)))
    each_step = steps * math.ceil(batch / ROWS_A_READ)
    reads = {"input": count / ROWS_A_READ, "recurrent": each_step, "projection": each_step}
    rest = chunk, numbers, tuple(name for name, n in reads.items() if n < READS_TO_REPAY_PACKING)
    # Wide weights outgrow a core's cache, and by columns each core reads only its share of them.
    if by_columns > by_rows or (by_columns == by_rows and width > 256):
        return Tuning(by_columns, 1, *rest)
    return Tuning(by_rows, by_rows, *rest)


def _matrices(job: Job) -> list[Array]:
    matrices = job.weights.input, job.weights.recurrent, job.weights.projection
    return [matrix for matrix in matrices if matrix is not None]


def _numbers(job: Job) -> str:
    from cells.backends.native.host import FEATURES

    if all(map(is_quantized, _matrices(job))) and job.sizes.heads == 1:
        return "int8"
    is_large = job.width >= NARROWEST_FOR_BFLOAT16 and job.steps * job.batch >= ROWS_A_READ
    has_products = job.x.dtype == jnp.bfloat16 and FEATURES.get("avx512bf16")
    return "bfloat16" if has_products and is_large else "float32"
