"""Comparing the kernel with the XLA back end on the device at hand."""

from functools import partial
from types import ModuleType

import jax
import numpy as np
from jaxtyping import Array, PyTree

from cells.backends import xla
from cells.backends.hopper import passes
from cells.backends.job import Job, Result, Target, Wanted
from cells.backends.timeline import Timeline
from cells.cell import Cell
from cells.weights import RecurrentWeights, weight_shapes

TOLERANCE = 2e-2  # Relative, in norm: a few roundings to bfloat16's eight bits.


def compare_with_xla(cell: Cell, dtype: np.dtype, width: int) -> None:
    """Raise unless values and all gradients agree, with random masks, resets and states."""
    rng, steps, batch = np.random.default_rng(0), 7, 19  # Odd sizes, which need padding.

    def normal(*shape: int) -> PyTree:
        return rng.standard_normal(shape, np.float32)

    def state() -> PyTree:
        return jax.tree.map(lambda _: normal(batch, width), cell.initial_state)

    shapes = weight_shapes(cell, width, width, width)
    w, u = (normal(*shapes[name]) * width**-0.5 for name in ("input", "recurrent"))
    live: PyTree = rng.random((steps, batch, 1)) < 0.8
    carries_state = ~live | (rng.random(live.shape) < 0.9)
    x, d_hs = ((live * normal(steps, batch, width)).astype(dtype) for _ in range(2))
    weights = RecurrentWeights(w, u, normal(*shapes["bias"]))
    job, cotangents = (
        Job(cell, Timeline(), weights, x, state(), live, carries_state),
        (d_hs, state()),
    )

    def evaluate(backend: ModuleType, tuning: object, job: Job, cotangents: Result) -> list[Array]:
        result, saved = backend.forward(job, tuning, True)
        gradients = backend.backward(job, tuning, result[0], saved, cotangents, Wanted())
        return jax.tree.leaves((result, gradients))

    got, expected = (
        jax.jit(partial(evaluate, *each))(job, cotangents)
        for each in [(passes, None), (xla, xla.tune(job, Target("cuda")))]
    )
    for a, b in zip(got, expected, strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        error = np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)
        if not error < TOLERANCE:
            raise ArithmeticError(f"relative error {error:.2g} in an array of shape {a.shape}")
