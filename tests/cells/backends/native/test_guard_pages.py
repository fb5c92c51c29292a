"""The kernels outside XLA, on arrays that touch protected pages, with threads that come late.

A stray access ends the process. Every array starts as NaN, so a stray value shows too.
"""

import ctypes
import math
import mmap
import threading
from dataclasses import replace
from functools import partial

import jax
import linear_oracle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import ir
from random_jobs import evaluate, random_job, with_gradients
from recurrent_oracle import assert_close, make, random_like, settings_of_a_step

import nnlib as nn
from cells.backends import native, reference
from cells.backends.job import Wanted
from cells.backends.native import (
    cross_entropy_kernel,
    diagonal_kernel,
    handler,
    host,
    language,
    passes,
    quantized_kernel,
    team,
)
from cells.backends.native.tuning import Tuning
from cells.backends.native.views import View
from cells.backends.timeline import Timeline
from cells.linear import scans
from cells.quantized import Quantized
from nnlib.layers import cross_entropy

pytestmark = pytest.mark.cpu_kernel

MOST_THREADS = 5
COUNTERS = team.counter_words(MOST_THREADS)
compiled = {}


def guarded(x, at_end):
    """A copy of `x`, or of rubbish in its shape, that touches a page which may not be touched."""
    size, page = math.prod(x.shape) * x.dtype.itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in 0, page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    inside = memory[page + at_end * (room - size) :][:size]
    inside[:] = 255  # NaN as a float.
    if not isinstance(x, jax.ShapeDtypeStruct):
        inside[:] = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    return inside.view(x.dtype).reshape(x.shape)


def compile_work(tree, variant, buffers):
    """`work(block, rank)`. The block holds the counters, then each array's address and sizes."""
    name = f"guarded_{len(compiled)}"
    signature = ir.FunctionType(language.VOID, [language.POINTER, language.INT])
    function = ir.Function(ir.Module(), signature, name)
    with language.define(function) as (address, rank):
        block, place, views = handler.words(address), COUNTERS, []
        for x in buffers:
            shape = tuple(block.item(place + 1 + axis) for axis in range(x.ndim))
            start = handler._follow(block, place).address
            views.append(View.dense(start, shape, handler.ELEMENTS[x.dtype.name]))
            place += 1 + x.ndim
        jax.tree.unflatten(tree, views).kernel(variant, team.Team(block, rank))
        language.emit().ret_void()
    address = host.compile_function(str(function.module), name)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)


def launch_between_guards(at_end, in_turn, arrays, variant, threads, vmap_method=None):
    """`launch` without XLA, which puts arrays side by side.

    `in_turn` runs the last helper to its end first, as XLA does when its queue is full.
    """
    leaves, tree = jax.tree.flatten(arrays)
    buffers = [guarded(getattr(leaf, "array", leaf), at_end) for leaf in leaves]
    block = np.array([0] * COUNTERS + [n for x in buffers for n in (x.ctypes.data, *x.shape)])
    block[team.THREADS] = threads
    if (key := (tree, repr(variant.identity))) not in compiled:
        compiled[key] = compile_work(tree, variant, buffers)
    work = partial(compiled[key], block.ctypes.data)
    workers = [threading.Thread(target=work, args=[n], daemon=True) for n in range(threads)][::-1]
    for worker in workers:
        worker.start()
        worker.join(60 * in_turn)
        assert not (in_turn and worker.is_alive()), "a thread waits for one that has not started"
    for worker in workers:
        worker.join()
    return jax.tree.unflatten(tree, buffers)


def between_guards(function, in_turn, module=passes):
    """What `function()` gives with the guard before the arrays, and with it after them."""
    for at_end in False, True:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "launch", partial(launch_between_guards, at_end, in_turn))
            yield function()


@st.composite
def jobs(draw):
    size, steps, batch = (draw(st.integers(1, most)) for most in (40, 9, 15))
    layer = make(input_size=size, **draw(settings_of_a_step(head_sizes=(32, 16, *range(3, 40)))))
    time = Timeline(draw(st.integers(0, 1)), draw(st.booleans()))
    return random_job(layer, time, steps, batch, alive=draw(st.sampled_from([0, 9, -9])))


tunings = st.builds(Tuning, st.integers(1, MOST_THREADS), st.integers(1, 3), st.integers(1, 40))


@pytest.mark.slow
@settings(max_examples=10)
@given(job=jobs(), tuning=tunings, in_turn=st.booleans())
def test_any_job_stays_inside_its_arrays_and_uses_no_rubbish(job, tuning, in_turn):
    expected, kernel = evaluate(job, options={}), (native, tuning)
    for got in between_guards(partial(with_gradients, kernel, kernel, job), in_turn):
        assert_close(got, expected, 5e-4)  # Long sums, and an sLSTM's quotients.


@pytest.mark.parametrize("numbers", ["float32", "bfloat16", "int8"])
@settings(max_examples=3)
@given(size=st.integers(1, 70), width=st.just(64) | st.integers(5, 70), tuning=tunings)
def test_narrow_products_and_unpacked_weights_stay_inside_their_arrays(
    numbers, size, width, tuning
):
    if numbers == "bfloat16" and not host.FEATURES.get("avx512bf16"):
        pytest.skip("this processor has no bfloat16 products")
    layer, tuning = (
        make("lstm", size, width),
        replace(tuning, numbers=numbers, in_place=("input", "recurrent")),
    )
    job = random_job(nn.quantize(layer) if numbers == "int8" else layer, Timeline(1), 9, 7)
    if numbers == "int8":
        run, expected = lambda: native.forward(job, tuning, False)[0], reference.run(job)
    else:
        run, expected = (
            partial(with_gradients, (native, tuning), (native, tuning), job),
            evaluate(job, options={}),
        )
    for got in between_guards(run, in_turn=False):
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            # Operands have eight bits, and one input alone is not averaged with others.
            assert np.linalg.norm(a - b) <= (
                1e-4 if numbers == "float32" else 0.03
            ) * np.linalg.norm(b)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=10)
@given(job=jobs(), tuning=tunings, in_turn=st.booleans(), seed=st.integers(0, 99))
def test_nonsense_in_every_residual_stays_inside_the_arrays(job, tuning, in_turn, seed):
    """Under `vmap` of `cond`, a backward pass also runs on what another branch saved."""
    rng = np.random.default_rng(seed)

    def nonsense(x):
        raw = rng.integers(0, 256, x.size * x.dtype.itemsize, np.uint8)
        return (raw * (rng.random(raw.size) < 0.7)).view(x.dtype).reshape(x.shape)

    def passes_on_nonsense():
        result, saved = native.forward(job, tuning, True)
        assert not any(np.isnan(x).any() for x in jax.tree.leaves(saved))
        garbled, outputs, saved = jax.tree.map(nonsense, (job, result[0], saved))
        garbled = replace(garbled, h_scale=job.h_scale)
        d_x = native.backward(garbled, tuning, outputs, saved, random_like(result), Wanted())[1]
        return np.asarray(d_x)[garbled.live.view(np.uint8)[..., 0] == 0]

    for at_dead_steps in between_guards(passes_on_nonsense, in_turn):
        assert not at_dead_steps.any()


@settings(max_examples=6)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 100)),
    switches=st.tuples(*[st.booleans()] * 4),
    threads=st.integers(1, MOST_THREADS),
)
def test_the_diagonal_kernels_stay_inside_their_arrays(shape, switches, threads):
    is_complex, a_is_constant, reverse, in_turn = switches
    h = np.zeros(shape, np.complex64 if is_complex else np.float32)
    like = h[:, :1] if a_is_constant else h, h, h[:, 0], (h, h[:, 0])
    a, b, state, cotangents = random_like(like)
    live, restarts = np.random.default_rng(0).random((2, *shape[:2], 1)) < 0.6
    job = scans.Diagonal(a / 2, state, live, ~(live & restarts), reverse)

    def both(forward, backward):
        result = forward(job, b)
        return result, backward(job, result[0], cotangents)

    expected = jax.jit(
        lambda: both(*(partial(f, "cpu") for f in (scans.forward, scans.backward)))
    )()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagonal_kernel, "_threads", lambda _: threads)
        kernels = partial(both, diagonal_kernel.forward, diagonal_kernel.backward)
        for got in between_guards(kernels, in_turn, diagonal_kernel):
            linear_oracle.assert_close(got, expected)


@settings(max_examples=6)
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 70), st.integers(1, 500)),
    alive=st.sampled_from([0, 0.7, 1]),
    threads=st.integers(1, MOST_THREADS),
    in_turn=st.booleans(),
)
def test_the_cross_entropy_kernel_stays_inside_its_arrays(sizes, alive, threads, in_turn):
    (rows, width, words), rng = sizes, np.random.default_rng(0)
    floats = (rng.standard_normal(s, np.float32) for s in ((width, words), words, (rows, width)))
    given = *floats, rng.integers(words, size=rows), rng.random(rows) < alive
    expected = jax.jit(partial(cross_entropy.plain_sums, "cpu"))(cross_entropy.Batch(*given, 0.25))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_entropy_kernel, "threads_for", lambda *_: min(threads, -(-words // 32)))
        run = partial(cross_entropy_kernel.run, *given, 0.25, gradients=True)
        for got in between_guards(run, in_turn, cross_entropy_kernel):
            assert_close(got, expected, 1e-3)  # Sums of hundreds of terms, some of them large.


@settings(max_examples=6)
@given(
    sizes=st.tuples(st.integers(1, 11), st.integers(1, 70), st.integers(1, 1200)),
    threads=st.integers(1, MOST_THREADS),
)
def test_the_quantized_kernel_stays_inside_its_arrays(sizes, threads):
    rng = np.random.default_rng(0)
    x, integers = rng.standard_normal(sizes[:2], np.float32), rng.integers(-128, 128, sizes[1:])
    matrix = Quantized.of_integers(np.int8(integers), rng.random(sizes[2], np.float32) / 128)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized_kernel, "threads_for", lambda *_: threads)
        for got in between_guards(
            partial(quantized_kernel.run, x, matrix), False, quantized_kernel
        ):
            assert_close(got, x @ (integers * np.asarray(matrix.scale)), 1e-3)
