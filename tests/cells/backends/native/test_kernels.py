"""The CPU kernels against the plain scan, for each way of dividing the work."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import pytest
from child_process import run_python
from random_jobs import evaluate, random_job, with_gradients
from recurrent_oracle import assert_close, make, normal

from cells.backends import native, xla
from cells.backends.job import Target
from cells.backends.native.tuning import Tuning
from cells.backends.timeline import Timeline

pytestmark = pytest.mark.cpu_kernel

# Sums here have hundreds of terms, in another order than the plain scan's.
TOLERANCE = 2e-4
CASES = {
    "one thread": ("lstm", 3, 4, 2, Timeline(1, reverse=True), Tuning(1, 1, 7)),
    "groups": ("gru", 20, 37, 9, Timeline(1), Tuning(2, 2, 5)),
    "more groups than rows": ("lstm", 3, 16, 2, Timeline(0), Tuning(4, 5, 64)),
    "columns": ("scattered", 33, 50, 13, Timeline(0, reverse=True), Tuning(3, 1, 20)),
    "several blocks": ("lstm", 270, 300, 11, Timeline(1), Tuning(4, 1, 192)),
    "stages": ("lstm", 5, 128, 5, Timeline(1), Tuning(3, 1, 20)),
    "two products": ("gru", 5, 70, 5, Timeline(0), Tuning(2, 1, 7)),
}
EVERY_SETTING = {"layer_norm": True, "zoneout": 0.3, "learn_initial_state": True}
SETTINGS = {
    "stages": {"peephole": True, "projection": 64, "heads": 4, **EVERY_SETTING},
    "two products": {"reset_after": False, "heads": 2, **EVERY_SETTING},
}


def job_and_kernel(case):
    kind, size, width, batch, time, tuning = CASES[case]
    layer = make(kind, size, width, **SETTINGS.get(case, {}))
    return random_job(layer, time, batch=batch), (native, tuning)


@cache
def by_the_plain_scan(case):
    return evaluate(job_and_kernel(case)[0], options={})


@pytest.mark.parametrize("case", CASES)
def test_no_tuning_changes_the_result(case):
    job, kernel = job_and_kernel(case)
    assert_close(evaluate(job, kernel), by_the_plain_scan(case), TOLERANCE)


@pytest.mark.slow
def test_more_threads_than_cores_and_the_other_vector_width_give_the_same():
    # XLA sizes its pool, and the kernels their vectors, once in a process.
    script = f"""
import loky, runpy
from cells.backends.native import host
host.LANES, loky.cpu_count = 48 - host.LANES, lambda: 4
for case in "groups", "several blocks":
    runpy.run_path({__file__!r})["test_no_tuning_changes_the_result"](case)
"""
    run_python("-c", script, NPROC="4")


@pytest.mark.parametrize("case", ["one thread", "columns", "stages", "two products"])
def test_either_pass_may_run_on_xla_instead(case):
    job, kernel = job_and_kernel(case)
    plain, expected = (xla, xla.tune(job, Target("cpu"))), by_the_plain_scan(case)
    assert_close(evaluate(job, kernel, plain), expected, TOLERANCE)
    assert_close(evaluate(job, plain, kernel), expected, TOLERANCE)


@pytest.mark.parametrize("wanted", [0, 1, 2], ids=["weights", "input", "state"])
def test_a_gradient_is_the_same_when_the_others_are_skipped(wanted):
    layer, x = make("gru", 5, 20), normal(3, 6, 5)
    arguments = layer, x, normal(3, 1, 20)

    def loss(backend, layer, x, state):
        return jnp.sin(layer(x, state, lengths=[6, 0, 3], backend=backend)[0]).sum()

    got, expected = (jax.jit(jax.grad(partial(loss, b), wanted)) for b in ("native", "reference"))
    assert_close(got(*arguments), expected(*arguments))


@pytest.mark.parametrize("tuning", [Tuning(2, 2, 16), Tuning(2, 1, 16)], ids=["groups", "columns"])
def test_calls_from_many_threads_at_once_repeat_bit_for_bit(tuning):
    job = random_job(make("lstm", 8, 64), Timeline(1), steps=30, batch=7)
    run = jax.jit(partial(with_gradients, (native, tuning), (native, tuning)))
    first = run(job)
    with ThreadPoolExecutor(6) as pool:
        for again in pool.map(lambda _: jax.block_until_ready(run(job)), range(50)):
            assert_close(again, first, 0)


def test_callbacks_that_run_a_layer_on_every_thread_do_not_deadlock():
    script = """
import jax, numpy as np, nnlib as nn
layer, x = nn.LSTM.init(jax.random.key(0), 32, 32), np.ones((2, 16, 40, 32), "f")
inner = jax.jit(lambda x: layer(x)[0])
on_host = lambda y: np.asarray(inner(np.asarray(y)))
twice = jax.pmap(lambda x: jax.pure_callback(on_host, x, inner(x)))
expected = inner(inner(x[0]))
print(all((np.asarray(twice(x)) == expected).all() for _ in range(100)))
"""
    assert run_python("-c", script, JAX_NUM_CPU_DEVICES="2", NPROC="2") == "True\n"
