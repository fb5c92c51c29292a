"""Trying the CPU kernels of `native.FUNCTIONS` beside their plain JAX."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from cells.backends import native
from cells.backends.choice import Unsupported
from cells.backends.native import requirements
from cells.linear import scans
from cells.quantized import Quantized
from nnlib.check.cases import Case
from nnlib.layers import cross_entropy

WORDS = 1001


def call_and_expected(case: Case) -> tuple[Callable[[], PyTree], PyTree]:
    """A call of the kernel, and the results and gradients that it should give."""
    if (kernel := native.kernel_of(case.cell)) is None:
        raise Unsupported("native", requirements.unmet() or "XLA refused the CPU kernel")
    rng, shape = np.random.default_rng(0), (case.batch, case.steps)
    x, y = rng.standard_normal((2, *shape, case.width), np.float32)
    live, carries_state = rng.random((2, *shape, 1)) < 0.8
    weight = rng.standard_normal((case.width, WORDS), np.float32) / case.width**0.5
    if case.cell == "quantized Linear":
        matrix = Quantized.of(jnp.asarray(weight))
        return partial(jax.jit(kernel.run), x[0], matrix), x[0] @ np.asarray(matrix)
    if case.cell == "linear_cross_entropy":
        labels = rng.integers(WORDS, size=shape)
        weight, bias, h, labels, live = jax.device_put((weight, weight[0], x, labels, live[..., 0]))
        batch = cross_entropy.Batch(weight, bias, h, labels, live, 0.1)
        run = jax.jit(partial(kernel.run, smoothing=0.1, gradients=True))
        return partial(run, weight, bias, h, labels, live), cross_entropy.plain_sums("cpu", batch)

    def recurrence(forward: Callable, backward: Callable, job: scans.Diagonal) -> PyTree:
        result = forward(job, y)
        return result, backward(job, result[0], result)

    job = scans.Diagonal(np.tanh(x), y[:, 0], live, carries_state | ~live)
    plain = partial(recurrence, partial(scans.forward, "cpu"), partial(scans.backward, "cpu"))
    run = jax.jit(partial(recurrence, kernel.forward, kernel.backward))
    return partial(run, job), jax.jit(plain)(job)
