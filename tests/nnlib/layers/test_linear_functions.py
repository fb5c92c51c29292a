import re
from functools import partial

import jax
import jax.numpy as jnp
import linear_oracle as oracle
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from linear_oracle import assert_close, assert_matches, flags, loop, poisoned
from random_jobs import cpu_kernels
from recurrent_oracle import normal, random_like, scratch_bytes
from scipy.signal import lfilter

import nnlib as nn
from cells.linear import diagonal, scans
from nnlib.layers import linear_functions


@pytest.fixture(params=["kernel", "cpu", "accelerator"])
def code(request, monkeypatch):
    """Run the diagonal recurrence by the kernel, or as a platform does without one."""
    if (on := request.param) != "kernel":
        monkeypatch.setattr(diagonal, "_pass", lambda name, _, *a: getattr(scans, name)(on, *a))
    linear_functions._recurrence.clear_cache()
    yield on
    linear_functions._recurrence.clear_cache()


def check_recurrence(a, b, state, tolerance=2e-5, **options):
    def expected(a, b, state):
        return loop(oracle.diagonal, (np.broadcast_to(a, b.shape), b), state, **options)

    assert_matches(partial(nn.linear_recurrence, **options), expected, (a, b, state), tolerance)


def test_any_recurrence_matches_the_loop(code):
    @settings(max_examples=6 if code == "kernel" else 2)
    @given(
        shape=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 70)),
        shared=st.sets(st.integers(0, 2)),
        switches=st.tuples(*[st.booleans()] * 4),
    )
    @example((3, 9, 37), set(), (False, True, True, True))
    @example((3, 7, 33), {0, 1}, (True, False, True, True))
    def check(shape, shared, switches):
        is_complex, reverse, *padded = switches
        a_shape = [1 if axis in shared else size for axis, size in enumerate(shape)]
        dtype = np.complex64 if is_complex else np.float32
        a, b, state = random_like([np.zeros(s, dtype) for s in (a_shape, shape, shape[::2])], 3)
        options = flags(0, *shape[:2], *padded)
        a = a if shared else poisoned(a, options["mask"])
        check_recurrence(a / 2, poisoned(b, options["mask"]), state, reverse=reverse, **options)

    check()


def test_decays_of_zero_one_and_below_zero_stay_exact_over_100000_steps(code):
    a = np.array([0, 1, -1, -0.5, 0.99, 2], np.float32)
    b = np.random.default_rng(0).integers(-3, 4, (1, 100_000, 6)).astype(np.float32)
    b[:, :-5, 5] = 0  # Powers of 2 overflow, and this state does not.
    h, last = nn.linear_recurrence(a, b)
    expected = np.stack([lfilter([1], [1, -float(a[n])], b[0, :, n]) for n in range(6)], -1)
    np.testing.assert_allclose(h[0], expected, atol=2e-4)
    np.testing.assert_array_equal(last, h[:, -1])


@pytest.mark.cpu_kernel
def test_threads_share_the_units_of_one_row():
    a, b = np.tanh(normal(1, 700, 200, seed=0)), normal(1, 700, 200)
    check_recurrence(a, b, normal(1, 200), **flags(1, 1, 700))


def test_a_reset_drops_a_state_that_is_not_finite():
    x, reset = normal(2, 3, 1, 2), np.tile([False, True, False], (2, 1))
    options = {"mask": ~np.eye(1, 3, dtype=bool).repeat(2, 0), "reset": reset}
    for run, shape in [
        (lambda x, state: nn.linear_recurrence(x[:, :, 0], x[:, :, 0], state, **options), (2, 2)),
        (lambda x, s: nn.linear_attention(x, x, x, s, beta=x[..., 0], **options), (2, 1, 2, 2)),
    ]:
        both = jax.jit(jax.value_and_grad(lambda *a, run=run: run(*a)[1].sum(), (0, 1)))
        assert_close(both(x, np.full(shape, np.nan, "f")), both(x, np.zeros(shape, "f")))


def recurrence_loss(a, b):
    return jnp.sin(nn.linear_recurrence(a, b, mask=b[..., 0] < 1)[0]).sum()


@pytest.mark.cpu_kernel
def test_a_cpu_runs_the_kernel_and_an_accelerator_no_loop():
    b, gradient = normal(2, 9, 3), jax.jit(jax.grad(recurrence_loss, (0, 1)))
    assert cpu_kernels(gradient.lower(b, b)) == {"diagonalforward", "diagonalbackward"}
    assert cpu_kernels(jax.jit(recurrence_loss).lower(b, b)) == {"diagonalforward"}
    for platform in "cuda", "tpu":
        text = gradient.trace(b, b).lower(lowering_platforms=(platform,)).as_text()
        assert not re.search("stablehlo.while|nnlib_", text)
    exported = jax.export.export(gradient)(b, b)
    assert "nnlib_" not in exported.mlir_module()
    assert_close(exported.call(b, b), gradient(b, b))


def attention_inputs(batch, steps, heads=2, keys=3, values=4, decay="head", delta=True):
    q, k = normal(2, batch, steps, heads, keys)
    shape = {"head": k.shape[:-1], "key": k.shape, None: ()}[decay]
    log_decay = decay and -(normal(*shape, seed=4) ** 2) / 4
    beta = 2 * oracle.expit(normal(batch, steps, heads, seed=5)) if delta else None
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    v, state = normal(batch, steps, heads, values, seed=3), normal(batch, heads, keys, values)
    return [q, k, v, log_decay, beta], state


def attend(q, k, v, log_decay, beta, state, **options):
    return nn.linear_attention(q, k, v, state, log_decay=log_decay, beta=beta, **options)


def check_attention(inputs, state, tolerance=2e-5, **options):
    def expected(*arrays):
        return loop(oracle.attention, arrays[:-1], arrays[-1], **options)

    assert_matches(partial(attend, **options), expected, (*inputs, state), tolerance)


@settings(max_examples=4)
@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 70), *[st.integers(1, 4)] * 3),
    decay=st.sampled_from([None, "head", "key"]),
    switches=st.tuples(*[st.booleans()] * 3),
)
@example((2, 33, 2, 3, 4), "key", (True, True, True))
@example((2, 65, 1, 65, 2), "head", (True, True, False))
@example((2, 40, 2, 3, 4), None, (False, True, True))
@example((2, 1, 2, 3, 4), "key", (True, False, False))
def test_any_attention_matches_the_loop(sizes, decay, switches):
    inputs, state = attention_inputs(*sizes, decay, switches[0])
    options = flags(0, *sizes[:2], *switches[1:])
    check_attention([poisoned(x, options["mask"]) for x in inputs], state, **options)


@pytest.mark.parametrize("decay", ["head", "key"])
def test_huge_decays_leave_the_small_ones_after_them_exact(decay):
    inputs, state = attention_inputs(2, 40, decay=decay, delta=decay == "head")
    inputs[3][0, :20], inputs[3][1, [3, 4, 35]], inputs[3][1, 9] = -100.3, -np.inf, -1e30
    check_attention(inputs, state, 2e-6)


def test_100_equal_keys_each_overwrite_the_last():
    (_, k, v, _, beta), state = attention_inputs(1, 100)
    k = np.broadcast_to(k[:, :1], k.shape)
    assert_close(attend(k, k, v, None, np.ones_like(beta), state)[0], v)
    check_attention([k, k, v, None, np.ones_like(beta)], state)


def test_attention_stays_exact_over_100000_steps():
    (q, k, v, log_decay, beta), state = attention_inputs(1, 100_000, 1, 2, 2)
    y, last = attend(q, k, v, log_decay, beta, state)
    # The last 500 steps have forgotten all before them.
    tail = [x[:, -500:] for x in (q, k, v, log_decay, beta)]
    expected, expected_last = loop(oracle.attention, tail, state)
    assert_close((y[:, -100:], last), (expected[:, -100:], expected_last))
    assert np.isfinite(y).all()


def test_attention_keeps_a_state_a_chunk_and_not_a_step():
    def scratch(steps):
        inputs, state = jax.eval_shape(lambda: attention_inputs(1, steps, 1, 64, 64))
        loss = jax.grad(lambda given: jnp.sin(attend(*given)[0]).sum())
        return scratch_bytes(loss, [*inputs, state])

    assert scratch(4096) < 4096 * 64 * 64 * 4 / 10


def by_recurrence(x, **options):
    return nn.linear_recurrence(jnp.tanh(x), x, **options)


def by_attention(x, **options):
    q = x[..., None, :]
    gates = {"log_decay": -(q**2), "beta": jax.nn.sigmoid(q[..., 0])}
    return nn.linear_attention(q, jnp.tanh(q) / 2, q, **gates, **options)


each_function = pytest.mark.parametrize("function", [by_recurrence, by_attention])


@each_function
def test_forward_mode_vmap_and_second_derivatives_agree_with_the_gradient(function):
    x, direction = normal(2, 3, 2, 2, 2)

    def loss(x):
        return jnp.sin(function(x, reset=x[..., 0] > 1)[0]).sum()

    @jax.jit
    def all_ways(x):
        gradient, curvature = jax.jvp(jax.grad(loss), [x], [direction])
        twice_reverse = jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x), direction))(x)
        mapped = jax.vmap(jax.grad(loss), 1, 1)(x), jax.grad(lambda x: jax.vmap(loss)(x).sum())(x)
        slope = jax.jvp(loss, [x], [direction])[1]
        return (slope, twice_reverse, *mapped), (
            jnp.vdot(gradient, direction),
            curvature,
            *[gradient] * 2,
        )

    assert_close(*all_ways(x))


@each_function
def test_half_precision_keeps_a_float32_state(function):
    x = jnp.asarray(normal(2, 4, 3), jnp.bfloat16)
    outputs, state = jax.jit(function)(x)
    assert (outputs.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close((outputs, state), jax.jit(function)(x.astype("f")), 2e-2)


def test_a_sum_of_half_precision_ones_does_not_stall_at_256():
    ones = jnp.ones((1000, 1, 1), jnp.bfloat16)
    assert nn.linear_recurrence(1, ones[..., 0])[1] == 1000 == nn.linear_attention(*[ones] * 3)[1]


@each_function
def test_no_steps_keep_the_state_and_an_impossible_length_gives_nan(function):
    x = normal(2, 2, 3)
    state = jax.jit(function)(x)[1]
    assert_close(jax.jit(function)(x[:, :0], state=state)[1], state, 0)
    last = jax.jit(function)(x, lengths=jnp.array([3, 2]))[1]
    assert np.isnan(last[0]).all() and np.isfinite(last[1]).all()


@each_function
def test_a_function_exports_to_onnx(function):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = nn.to_onnx(lambda x: function(x)[0], normal(2, 5, 3))
    session, x = onnxruntime.InferenceSession(model.SerializeToString()), normal(3, 40, 3)
    assert_close(session.run(None, {session.get_inputs()[0].name: x}), jax.jit(function)(x)[0])


B, Q = np.ones((2, 5, 3), "f"), np.ones((2, 5, 1, 3), "f")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.linear_recurrence(B[:, :4], B), r"a to broadcast to b's shape \[2, 5, 3\]"),
        (lambda: nn.linear_recurrence(1, B.astype(int)), "b to be floating or complex"),
        (lambda: nn.linear_recurrence(1, B[0, 0]), r"b of shape \[..., T, H\]"),
        (lambda: nn.linear_recurrence(1, B, B[0]), r"a state of shape \[2, 3\]"),
        (lambda: nn.linear_recurrence(1, B, B[:, 0].astype("e")), "a state of float32 or wider"),
        (lambda: nn.linear_recurrence(1, B, B[:, 0] * 1j), "a real state"),
        (lambda: nn.linear_recurrence(1, B, lengths=[6, 1]), r"lengths in 0..5"),
        (lambda: nn.linear_attention(Q, Q[..., :2], Q), r"k of shape \[2, 5, 1, 3\]"),
        (lambda: nn.linear_attention(Q, Q, Q[:1]), r"v of shape \[2, 5, 1, 3\]"),
        (lambda: nn.linear_attention(Q, Q, Q, log_decay=B), r"log_decay of shape \[2, 5, 1\] or"),
        (lambda: nn.linear_attention(Q, Q, Q, beta=Q), r"beta of shape \[2, 5, 1\]"),
        (lambda: nn.linear_attention(Q, Q, Q, reset=B), r"reset of shape \[2, 5\]"),
    ],
)
def test_an_error_names_the_function_and_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=rf"^linear_\w+ needs {message}"):
        call()


@pytest.mark.parametrize("keys", [(), (4,)], ids=["for each head", "for each key"])
def test_a_strong_decays_tiny_gradient_is_not_lost_in_rounding(keys):
    q, k, v = normal(3, 8, 1, 4)
    log_decay = np.full((8, 1, *keys), -20, "f")
    found = jax.grad(lambda g: nn.linear_attention(q, k, v, log_decay=g)[0].sum())(log_decay)
    # Only what each step reads of the one before it is left.
    by_key = np.exp(-20.0) * q[1:] * k[:-1] * v[:-1].sum(-1, keepdims=True)
    np.testing.assert_allclose(found[1:], by_key if keys else by_key.sum(-1), rtol=1e-3)


def test_a_parallel_scan_keeps_a_zero_state_under_complex_growth():
    a, b = jnp.full((1, 1024, 1), 1.2 + 1.6j), jnp.zeros((1, 1024, 1), "F").at[:, -1].set(1)
    job = scans.Diagonal(a, b[:, 0], None, None)
    assert (jax.jit(lambda: scans.states("accelerator", job, b))() == b).all()
