"""The portable fast back end: one `custom_vjp` around the sequence, tuned for each platform."""

from functools import partial

from cells import reference
from cells.cell import Cell
from cells.derivatives import differentiable
from cells.job import Job, Result
from cells.timeline import Timeline
from cells.xla.passes import backward, forward
from cells.xla.tuning import Tuning, tune


def run(cell: Cell, time: Timeline, job: Job, tuning: Tuning | None = None) -> Result:
    tuning = tuning or tune(job, time)
    return differentiable(
        lambda job: forward(cell, time, tuning, job, save=False)[0],
        partial(forward, cell, time, tuning, save=True),
        partial(backward, cell, time, tuning),
        twin=partial(reference.run, cell, time),
    )(job)
