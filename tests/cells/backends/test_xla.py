"""Each platform's tuning, run here and compiled as users compile it, against the plain scan."""

import jax
import jax.numpy as jnp
import pytest
from random_jobs import evaluate, random_job
from recurrent_oracle import assert_close, make

from cells.backends import xla
from cells.backends.timeline import Timeline
from cells.backends.xla.tuning import Tuning

F32 = jnp.dtype("float32")


@pytest.mark.parametrize(
    ("kind", "time", "tuning", "tolerance"),
    [
        ("lstm", Timeline(1, reverse=True), Tuning(F32, chunk=4, weights_first=(True, True)), 2e-5),
        ("gru", Timeline(1), Tuning(F32, chunk=3), 2e-5),
        ("scattered", Timeline(0, reverse=True), Tuning(F32, chunk=5), 2e-5),
        ("gru", Timeline(0), Tuning(jnp.dtype("bfloat16"), chunk=10, unroll=8), 5e-2),
    ],
    ids=["overlapping chunks", "one step left over", "even chunks", "accelerator"],
)
def test_no_tuning_changes_the_result(kind, time, tuning, tolerance):
    job = random_job(make(kind), time)
    assert_close(evaluate(job, (xla, tuning)), evaluate(job), tolerance)


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_inference_saves_no_residuals(backend):
    layer, x = make("lstm", 64, 64, time_major=True), jax.ShapeDtypeStruct((4096, 16, 64), F32)
    compiled = jax.jit(lambda f, x: f(x, backend=backend)).lower(layer, x).compile()
    # Residuals alone would be five times the output. An accelerator projects all steps at once.
    limit = 2 if jax.default_backend() == "cpu" else 6.5
    assert compiled.memory_analysis().temp_size_in_bytes < limit * 4 * x.size
