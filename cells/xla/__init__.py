"""The portable fast back end: one `custom_vjp` around the sequence, tuned for each platform."""

from functools import partial

from cells import reference
from cells.cell import Cell
from cells.derivatives import differentiable
from cells.job import Job, Result
from cells.xla.passes import backward, forward
from cells.xla.tuning import Tuning, tune


def run(cell: Cell, job: Job, tuning: Tuning | None = None) -> Result:
    tuning = tuning or tune(job)
    return differentiable(
        lambda job: forward(cell, tuning, job, save=False)[0],
        partial(forward, cell, tuning, save=True),
        partial(backward, cell, tuning),
        twin=partial(reference.run, cell),
    )(job)
