"""The operations that are rewritten for the kernels, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from gpu_cases import new_enough
from jax import lax

from cells.backends.gpu.operations import BUILT_IN, rewritten

pytestmark = new_enough

SIZES = np.float32([0, 1e-30, 1e-9, 1e-4, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 1e9, np.inf, np.nan])
X = np.concatenate([SIZES, -SIZES])


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (jnp.log1p, np.log1p),
        (jnp.expm1, np.expm1),
        (jnp.floor, np.floor),
        (jnp.ceil, np.ceil),
        (jnp.isfinite, np.isfinite),
        (lambda x: 1 + lax.erfc(x), lambda x: 1 + scipy.special.erfc(x)),
        (jnp.exp2, np.exp2),
        (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
        (jax.vmap(jax.grad(lambda x: x + jnp.tanh(x))), lambda x: 1 + np.cosh(x) ** -2),
        *[(lambda x, y=y: x**y,) * 2 for y in (-2, 0, 1, 3, 0.0, 2.0, -3.0, 1.5)],
        (lambda x: 1.0**x + 0.5**x,) * 2,
    ],
)
def test_a_rewritten_operation_uses_only_built_in_ones_and_keeps_its_values(function, oracle):
    def run(x):
        return rewritten(lambda: function(x))

    assert {equation.primitive.name for equation in jax.make_jaxpr(run)(X).eqns} <= BUILT_IN
    with np.errstate(all="ignore"):
        expected = np.float32(oracle(np.float64(X)))
    got = np.float32(run(X))  # Under `jit`, XLA would cancel `(1 + x) - 1`. Mosaic does not.
    # A power is the exponential of a logarithm, and so loses a bit for each doubling of that.
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-37)
