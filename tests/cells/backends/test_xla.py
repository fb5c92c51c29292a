"""Each platform's tuning, run here and compiled as users compile it, against the plain scan."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_jobs import evaluate, random_job
from recurrent_oracle import assert_close, make, scratch_bytes, settings_of_a_step

from cells.backends import xla
from cells.backends.job import Target
from cells.backends.timeline import Timeline
from cells.backends.xla.tuning import Tuning

F32 = jnp.dtype("float32")
JOB = random_job(make("lstm"), Timeline())


@pytest.mark.parametrize(
    ("kind", "time", "tuning", "tolerance"),
    [
        ("lstm", Timeline(1, reverse=True), Tuning(F32, chunk=4, weights_first=(True, True)), 2e-5),
        ("gru", Timeline(1), Tuning(F32, chunk=3), 2e-5),
        ("scattered", Timeline(0, reverse=True), Tuning(F32, chunk=5), 2e-5),
        (
            "gru",
            Timeline(0),
            Tuning(jnp.dtype("bfloat16"), 10, 5, barriers=True, partial_sums=1),
            5e-2,
        ),
    ],
    ids=["overlapping chunks", "one step left over", "even chunks", "accelerator"],
)
def test_no_tuning_changes_the_result(kind, time, tuning, tolerance):
    job = random_job(make(kind), time)
    assert_close(evaluate(job, (xla, tuning)), evaluate(job, options={}), tolerance)


@settings(max_examples=3)
@given(st.data())
def test_a_gpus_blocks_and_copies_do_not_change_the_result(data):
    layer = make(**data.draw(settings_of_a_step()))
    time = Timeline(data.draw(st.sampled_from([0, 1])), data.draw(st.booleans()))
    job = random_job(layer, time, steps=7, batch=data.draw(st.sampled_from([2, 1])))
    if data.draw(st.booleans()):
        job = replace(job, x=jnp.nan_to_num(job.x), live=None, h_scale=None)
    chunk, unroll = data.draw(st.sampled_from([(4, 2), (3, 3), (6, 2)]))  # The chunks overlap.
    tuning = replace(xla.tune(job, Target("cuda")), chunk=chunk, unroll=unroll)
    parts = tuning.partial_sums * data.draw(st.integers(1, 2))
    tuning = replace(tuning, partial_sums=parts, parts_in_rows=data.draw(st.booleans()))
    assert_close(evaluate(job, (xla, tuning), options={}), evaluate(job, options={}), 1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "in_rows"),
    [
        ("lstm", {"peephole": True, "zoneout": 0.3, "learn_initial_state": True}, True),
        ("slstm", {"zoneout": 0.3}, False),  # It divides by zero in the padding.
        ("scattered", {}, True),
    ],
)
def test_a_backward_step_in_one_kernel_has_the_same_gradients(kind, options, in_rows):
    job = random_job(make(kind, 3, 11, **options), Timeline(1, reverse=True), steps=5)
    tuning = xla.tune(job, Target("cuda"))
    assert tuning.partial_sums
    tuning = replace(tuning, chunk=4, unroll=2, partial_sums=2, parts_in_rows=in_rows)
    assert_close(evaluate(job, (xla, tuning), options={}), evaluate(job, options={}), 1e-4)


@settings(max_examples=200)
@given(st.integers(1, 100) | st.integers(1, 100_000), st.sampled_from(["cuda", "tpu"]))
def test_blocks_fill_a_chunk_and_few_steps_run_twice(steps, platform):
    job = replace(JOB, x=jax.ShapeDtypeStruct((steps, 2, 3), F32))
    tuning = xla.tune(job, Target(platform))
    assert tuning.chunk <= steps and tuning.chunk % tuning.unroll == 0
    assert -steps % tuning.chunk <= 1 + steps / 8


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_inference_saves_no_residuals(backend):
    layer, x = make("lstm", 64, 64, time_major=True), jax.ShapeDtypeStruct((4096, 16, 64), F32)
    scratch = scratch_bytes(lambda f, x: f(x, backend=backend), layer, x)
    # Residuals alone would be five times the output. An accelerator projects all steps at once.
    limit = 2 if jax.default_backend() == "cpu" else 6.5
    assert scratch < limit * 4 * x.size
