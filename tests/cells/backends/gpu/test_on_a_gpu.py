"""The kernels on real hardware. `make test-gpu` runs these."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_cases import TOLERANCES, assert_matches_float64, case, new_enough, with_gradients
from recurrent_oracle import assert_close, make, normal, random_like

CAPABILITY = float(getattr(jax.devices()[0], "compute_capability", 0))
AMPERE = pytest.mark.skipif(CAPABILITY < 8, reason="needs an Ampere or later GPU")
HOPPER = pytest.mark.skipif(CAPABILITY != 9, reason="needs a Hopper GPU")
HALF = "bfloat16", "float16"

pytestmark = [pytest.mark.gpu, new_enough]


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision(None):
        yield


def compare_and_repeat(backend, arguments):
    arguments = jax.device_put(arguments)
    got = with_gradients(backend, *arguments)
    # The hardware's tanh adds to the error that the interpreter shows.
    tolerance = max(TOLERANCES[got[0][0].dtype.name], 5e-3)
    assert_matches_float64(got, *arguments, tolerance=tolerance)
    for _ in range(50):
        again = jax.tree.map(jnp.array_equal, with_gradients(backend, *arguments), got)
        assert jax.tree.all(again)


@AMPERE
@pytest.mark.parametrize("dtype", ["float32", *HALF])
@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn", "slstm", "scattered", "fed back"])
@pytest.mark.parametrize(
    "shape", [(1, 8, 64), (7, 33, 100), (35, 1024, 128), (10_000, 3, 20)], ids=str
)
def test_ampere_matches_float64_and_repeats_bit_for_bit(shape, kind, dtype):
    compare_and_repeat("ampere", case(kind, *shape, dtype, bidirectional=True))


@HOPPER
@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn", "slstm", "coupled", "scattered"])
@pytest.mark.parametrize(
    "shape", [(1, 16, 64), (2, 1, 128), (7, 33, 150), (35, 1024, 256), (10_000, 3, 200)], ids=str
)
def test_hopper_matches_float64_and_repeats_bit_for_bit(shape, kind, dtype):
    compare_and_repeat("hopper", case(kind, *shape, dtype, bidirectional=True))


@pytest.mark.parametrize(
    "backend", [pytest.param("ampere", marks=AMPERE), pytest.param("hopper", marks=HOPPER)]
)
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_kernel_runs_under_vmap(backend, kind):
    layer, x = make(kind, 3, 100), normal(2, 3, 9, 3, dtype=jnp.bfloat16)
    ensemble = jax.tree.map(lambda *a: np.stack(a), layer, random_like(layer, 1, 0.1))
    got, expected = (
        jax.vmap(lambda f, x, name=name: f(x, backend=name))(ensemble, x)
        for name in (backend, "xla")
    )
    assert_close(got, expected, 5e-2)
