"""Calls of a layer with everything in use, for the tests of the GPU kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import make, normal, random_state

from cells.backends.gpu.requirements import OLDEST_JAX

new_enough = pytest.mark.skipif(
    jax.__version_info__ < OLDEST_JAX, reason="the GPU kernels need JAX 0.11.2"
)
# Relative, in norm: a few roundings to the eleven bits of TF32 and float16, or bfloat16's eight.
TOLERANCES = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 2e-2}


def case(kind, steps, batch, width, dtype, **options):
    """A layer, an input with NaN at its dead steps, a state, and the call's other arguments."""
    layer = make(kind, 5, width, **options)
    mask, reset = normal(2, batch, steps) < np.array([1, -1])[:, None, None]
    mask[0] = batch == 1
    x = np.where(mask[..., None], normal(batch, steps, 5), np.nan).astype(jnp.dtype(dtype))
    return layer, x, random_state(layer, batch), {"mask": mask, "reset": reset}


@partial(jax.jit, static_argnums=0)
def with_gradients(backend, layer, x, state, others, size=1.0):
    """The result, and the gradients for cotangents of about this `size`."""
    result, pull = jax.vjp(lambda f, *a: f(*a, backend=backend, **others), layer, x, state)
    cotangents = jax.tree.map(lambda y: size * normal(*y.shape, seed=3), result)
    return result, pull(jax.tree.map(lambda d, y: d.astype(y.dtype), cotangents, result))


def in_float64(function, *arguments):
    def widen(x):
        return np.asarray(x, np.float64) if jax.dtypes.issubdtype(x.dtype, jnp.floating) else x

    with jax.enable_x64():
        return jax.device_get(function(*jax.tree.map(widen, arguments)))


def assert_near(got, expected, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(np.asarray(a, np.float64) - b) <= tolerance * np.linalg.norm(b)


def assert_matches_float64(got, layer, x, *rest, tolerance=None):
    expected = in_float64(partial(with_gradients, "reference"), layer, x, *rest)
    assert_near(got, expected, tolerance or TOLERANCES[x.dtype.name])
