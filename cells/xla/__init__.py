"""The portable fast back end: one `custom_vjp` around the sequence, tuned for each platform."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax

from cells import reference
from cells.cell import Cell
from cells.derivatives import differentiable
from cells.job import Job, Result
from cells.xla.passes import backward, forward
from cells.xla.tuning import Tuning, tune


def run(cell: Cell, job: Job, tuning: Tuning | None = None) -> Result:
    tuning = tuning or tune(cell, job)
    infer = _tuned(partial(forward, cell, save=False), tuning)
    return differentiable(
        lambda job: infer(job)[0],
        _tuned(partial(forward, cell, save=True), tuning),
        _tuned(partial(backward, cell), tuning),
        twin=partial(reference.run, cell),
    )(job)


def _tuned(one_pass: Any, tuning: Tuning) -> Any:
    if not tuning.one_kernel:
        return partial(one_pass, tuning)
    # Under vmap the products become matrix products, which XLA cannot put in that kernel.
    plain = partial(one_pass, replace(tuning, one_kernel=False))
    guarded = jax.custom_batching.custom_vmap(lambda *args: one_pass(tuning, *args))

    @guarded.def_vmap
    def batched(_: int, is_batched: Any, *args: Any) -> Any:
        result = jax.vmap(plain, jax.tree.map(lambda b: 0 if b else None, tuple(is_batched)))(*args)
        return result, jax.tree.map(lambda _: True, result)

    return guarded
