"""How the kernels divide a job among threads. No choice changes more than the rounding."""

import math
import os
from dataclasses import dataclass

from cells.job import Job
from cells.timeline import Timeline

CHUNK_ROWS = 192
WAKING_COST = 2_000_000  # In multiply-adds: what a thread must have to do, to be worth waking.
WAITING_COST = 16_000  # The same for each thread's part in the waits of one step.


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


def tune(job: Job, time: Timeline) -> Tuning:
    steps, (batch, width) = job.x.shape[time.axis], job.state[0].shape
    count, step_cost = steps * batch, batch * job.weights.recurrent.size
    cost = count * (job.weights.input.size + job.weights.recurrent.size)
    threads = min(len(os.sched_getaffinity(0)), cost // WAKING_COST)
    by_rows = max(1, min(threads, batch, count // width))
    by_columns = min(threads, width // 32, math.isqrt(step_cost // WAITING_COST))
    # Wide weights outgrow a core's cache, and by columns each core reads only its share of them.
    if by_columns > by_rows or (by_columns == by_rows and width > 256):
        return Tuning(by_columns, 1, min(CHUNK_ROWS, count))
    return Tuning(by_rows, by_rows, min(CHUNK_ROWS, count))
