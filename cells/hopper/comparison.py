"""Comparing the kernel with the XLA back end on the device at hand."""

from functools import partial
from typing import Any

import jax
import numpy as np

from cells import xla
from cells.cell import Cell
from cells.job import Job, RecurrentWeights, weight_shapes
from cells.timeline import Timeline

TOLERANCE = 2e-2  # Relative, in norm: a few roundings to bfloat16's eight bits.


def compare_with_xla(kernel: Any, cell: Cell, dtype: Any, width: int) -> None:
    """Raise unless values and all gradients agree, with random masks, resets and states."""
    rng, steps, batch = np.random.default_rng(0), 7, 19  # Odd sizes, which need padding.

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    def state() -> Any:
        return jax.tree.map(lambda _: normal(batch, width), cell.initial_state)

    shapes = weight_shapes(cell, width, width, width)
    w, u = (normal(*shapes[name]) * width**-0.5 for name in ("input", "recurrent"))
    live: Any = rng.random((steps, batch, 1)) < 0.8
    keep = ~live | (rng.random(live.shape) < 0.9)
    x, d_hs = ((live * normal(steps, batch, width)).astype(dtype) for _ in range(2))
    arrays, cotangents = (
        (RecurrentWeights(w, u, normal(*shapes["bias"])), x, state()),
        (d_hs, state()),
    )

    def evaluate(run: Any, arrays: Any, flags: Any, cotangents: Any) -> list[Any]:
        result, pull = jax.vjp(lambda *arrays: run(cell, Timeline(), Job(*arrays, *flags)), *arrays)
        return jax.tree.leaves((result, pull(cotangents)))

    got, expected = (
        jax.jit(partial(evaluate, run))(arrays, (live, keep), cotangents)
        for run in (kernel, xla.run)
    )
    for a, b in zip(got, expected, strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        error = np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)
        if not error < TOLERANCE:
            raise ArithmeticError(f"relative error {error:.2g} in an array of shape {a.shape}")
