"""The CPU kernels against the plain scan, for each way of dividing the work."""

import ctypes
import math
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import ir
from random_jobs import evaluate, random_job, with_gradients
from recurrent_oracle import assert_close, make, normal, random_like

from cells import native, reference
from cells.job import Wanted
from cells.native import handler, host, language, passes, portable, team
from cells.native.handler import ELEMENTS
from cells.native.steps import Steps
from cells.native.tuning import Tuning
from cells.native.views import View
from cells.timeline import Timeline

# Sums here have hundreds of terms, in another order than the plain scan's.
TOLERANCE = 2e-4
CASES = {
    "one thread": ("lstm", 3, 4, 2, Timeline(1, reverse=True), Tuning(1, 1, 7)),
    "groups": ("gru", 20, 37, 9, Timeline(1), Tuning(2, 2, 5)),
    "more groups than rows": ("lstm", 3, 16, 2, Timeline(0), Tuning(4, 5, 64)),
    "columns": ("scattered", 33, 50, 13, Timeline(0, reverse=True), Tuning(3, 1, 20)),
    "several blocks": ("lstm", 270, 300, 11, Timeline(1), Tuning(4, 1, 192)),
}


def check(kind, size, width, batch, time, tuning):
    layer = make(kind, size, width)
    job = random_job(layer, time, batch=batch)
    got = evaluate(partial(native.run, layer.cell, time, tuning=tuning), job)
    assert_close(got, evaluate(partial(reference.run, layer.cell, time), job), TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_no_tuning_changes_the_result(case):
    check(*CASES[case])


def test_more_threads_than_cores_and_the_other_vector_width_give_the_same():
    # XLA sizes its pool, and the kernels their vectors, once in a process.
    environment = os.environ | {"NPROC": "4", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = (
        "from cells.native import host; host.LANES = 48 - host.LANES; import runpy; "
        f"tests = runpy.run_path({__file__!r}); "
        "[tests['check'](*tests['CASES'][case]) for case in ('groups', 'several blocks')]"
    )
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("tuning", [Tuning(2, 2, 16), Tuning(2, 1, 16)], ids=["groups", "columns"])
def test_calls_from_many_threads_at_once_repeat_bit_for_bit(tuning):
    layer, time = make("lstm", 8, 64), Timeline(1)
    job = random_job(layer, time, steps=30, batch=7)
    run = jax.jit(partial(with_gradients, partial(native.run, layer.cell, time, tuning=tuning)))
    first = run(job)
    with ThreadPoolExecutor(6) as pool:
        for again in pool.map(lambda _: jax.block_until_ready(run(job)), range(50)):
            assert_close(again, first, 0)


def guarded(x, at_end):
    """A copy of `x`, or of rubbish in its shape, that touches a page which may not be touched."""
    size, page = math.prod(x.shape) * x.dtype.itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in 0, page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    inside = memory[page + at_end * (room - size) :][:size]
    inside[:] = 255  # NaN as a float.
    array = inside.view(x.dtype).reshape(x.shape)
    if not isinstance(x, jax.ShapeDtypeStruct):
        array[...] = x
    return array


@cache
def compiled_work(tree, variant, types):
    """A function of the team's counters, followed by each array's address and sizes."""
    function = ir.Function(ir.Module(), ir.FunctionType(language.VOID, [language.POINTER]), "work")
    with language.define(function) as (address,):
        block, place, views = handler.words(address), team.counter_words(3), []
        for rank, dtype in types:
            shape = tuple(block.item(place + 1 + axis) for axis in range(rank))
            views.append(View.dense(handler._follow(block, place).address, shape, ELEMENTS[dtype]))
            place += 1 + rank
        jax.tree.unflatten(tree, views).kernel(variant, team.Team(block, language.constant(0)))
        language.emit().ret_void()
    address = host.compile_function(str(function.module), "work")
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def launch_between_guards(at_end, arrays, variant, _):
    """`launch` without XLA, which puts arrays side by side. One thread does the work of three."""
    leaves, tree = jax.tree.flatten(arrays)
    buffers = [guarded(getattr(leaf, "array", leaf), at_end) for leaf in leaves]
    sizes = (word for x in buffers for word in (x.ctypes.data, *x.shape))
    block = np.array([0] * team.counter_words(3) + list(sizes))
    block[team.THREADS] = 3
    compiled_work(tree, variant, tuple((x.ndim, x.dtype.name) for x in buffers))(block.ctypes.data)
    return jax.tree.unflatten(tree, buffers)


@settings(max_examples=8)
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (40, 70, 9, 15))),
    tuning=st.builds(Tuning, st.integers(1, 4), st.integers(1, 3), st.integers(1, 40)),
    time=st.builds(Timeline, st.integers(0, 1), st.booleans()),
    alive=st.sampled_from([0, 9, -9]),
)
def test_any_sizes_stay_inside_their_arrays_and_use_no_rubbish(sizes, tuning, time, alive):
    layer = make("gru", *sizes[:2])
    job, cell = random_job(layer, time, *sizes[2:], alive), layer.cell
    steps = Steps.of(cell, job.state[0].shape)
    expected = jax.jit(partial(with_gradients, partial(reference.run, cell, time)))(job)
    for at_end in False, True:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(passes, "launch", partial(launch_between_guards, at_end))
            forward = partial(passes.forward, cell, steps.forward, time, tuning, job)
            (inferred, _), (result, saved) = forward(save=False), forward(save=True)
            cotangents = random_like(result)
            gradients = passes.backward(
                cell, steps.backward, tuning, job, saved, cotangents, Wanted()
            )
        assert_close((inferred, result, gradients), expected, TOLERANCE)


@pytest.mark.parametrize("wanted", [0, 1, 2], ids=["weights", "input", "state"])
def test_a_gradient_is_the_same_when_the_others_are_skipped(wanted):
    layer, x = make("gru", 5, 20), normal(3, 6, 5)
    arguments = layer, x, normal(3, 1, 20)

    def loss(backend, layer, x, state):
        return jnp.sin(layer(x, state, lengths=[6, 0, 3], backend=backend)[0]).sum()

    got, expected = (jax.jit(jax.grad(partial(loss, b), wanted)) for b in ("native", "reference"))
    assert_close(got(*arguments), expected(*arguments))


@pytest.mark.parametrize("case", ["one thread", "groups", "columns"])
def test_the_backward_kernel_reads_residuals_that_plain_jax_made(case):
    kind, size, width, batch, time, tuning = CASES[case]
    layer = make(kind, size, width)
    job, cell = random_job(layer, time, batch=batch), layer.cell

    def gradients(job):
        result, saved = portable.forward(cell, time, tuning.groups, job)
        step = Steps.of(cell, (batch, width)).backward
        return passes.backward(cell, step, tuning, job, saved, random_like(result), Wanted())

    expected = evaluate(partial(reference.run, cell, time), job)[2]
    assert_close(jax.jit(gradients)(job), expected, TOLERANCE)


def test_callbacks_that_run_a_layer_on_every_thread_do_not_deadlock():
    script = """
import jax, numpy as np, nnlib as nn
layer, x = nn.LSTM.init(jax.random.key(0), 32, 32), np.ones((2, 16, 40, 32), "f")
inner = jax.jit(lambda x: layer(x)[0])
on_host = lambda y: np.asarray(inner(np.asarray(y)))
twice = jax.pmap(lambda x: jax.pure_callback(on_host, x, inner(x)))
expected = inner(inner(x[0]))
assert all((np.asarray(twice(x)) == expected).all() for _ in range(100))
"""
    settings = {"JAX_NUM_CPU_DEVICES": "2", "NPROC": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, timeout=200)
    assert done.returncode == 0
