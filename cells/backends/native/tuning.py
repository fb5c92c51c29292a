"""How the kernels divide a job among threads. No choice changes more than the rounding."""

import math
from dataclasses import dataclass

from cells.backends.job import Job, Target

CHUNK_ROWS = 192
SMALL_WEIGHTS = 1 << 17  # This many floats fit in a core's own cache.

# Costs, in the time of a multiply-add.
GATE_COST, ROW_COST = 32, 1_000  # Of one unit's gate, and of visiting one step of one row.
WAKING_COST = 1_000_000  # What a thread must have to do, to be worth waking.
WAITING_COST = 32_000  # Of each thread's part in the waits of one step.


@dataclass(frozen=True)
class Tuning:
    """
    Attributes:
        threads: The most that may work on the job.
        groups: How many parts of the batch run without waiting for each other. Each has its own
            copy of the weights' gradients. With one, threads share the columns of each product.
        chunk: How many live steps share one input projection and one product for each gradient.
    """

    threads: int
    groups: int
    chunk: int

    @property
    def by_columns(self) -> bool:
        return self.groups == 1 and self.threads > 1


def usable_cores() -> int:
    """The fewest that the machine, this process's affinity and a container's CPU quota allow."""
    import loky

    return loky.cpu_count()


def tune(job: Job, target: Target) -> Tuning:
    steps, batch, width = job.steps, job.batch, job.width
    matrices = job.weights.input, job.weights.recurrent, job.weights.projection
    count, weights = steps * batch, sum(matrix.size for matrix in matrices if matrix is not None)
    step_cost = batch * (weights + GATE_COST * job.weights.bias.size + ROW_COST)
    threads = min(usable_cores(), steps * step_cost // WAKING_COST)
    # The groups' copies of the gradients should not outweigh what is saved of the steps.
    steps_a_copy = min(width, 64) if weights <= SMALL_WEIGHTS else width
    by_rows = max(1, min(threads, batch, count // steps_a_copy))
    by_columns = min(threads, width // 16, math.isqrt(step_cost // WAITING_COST))
    chunk = min(count, CHUNK_ROWS)
    # Wide weights outgrow a core's cache, and by columns each core reads only its share of them.
    if by_columns > by_rows or (by_columns == by_rows and width > 256):
        return Tuning(by_columns, 1, chunk)
    return Tuning(by_rows, by_rows, chunk)
