"""Values and gradients of the recurrent layers, against NumPy loops and their differences."""

import os
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent_oracle import (
    OPTIMISED,
    assert_close,
    make,
    normal,
    random_like,
    random_state,
    run_batch,
    settings_of_a_step,
)

import nnlib as nn

PORTABLE = "reference", "xla"
BOTH = {"bidirectional": True}
LAYERS = {
    "lstm": partial(make, "lstm", layers=2, **BOTH),
    "gru": partial(make, "gru", **BOTH),
    "gru remat": partial(make, "gru", remat=True, **BOTH),
    "relu": partial(make, "rnn", activation="relu", reverse=True),
    "tanh": partial(make, "rnn"),
    "slstm": partial(make, "slstm", **BOTH),
    "coupled": partial(make, "coupled", layer_norm=True),
    "scattered": partial(make, "scattered"),
    "reset before": partial(make, "gru", reset_after=False, layer_norm=True, reverse=True),
    "every lstm setting": partial(
        make,
        "lstm",
        peephole=True,
        projection=2,
        layer_norm=True,
        layers=2,
        remat=True,
        heads=2,
        zoneout=0.2,
        learn_initial_state=True,
    ),
    "decaying": partial(make, "decaying", learn_initial_state=True, **BOTH),
}


@partial(jax.jit, static_argnames="backend")
def with_gradients(layer, x, state, cotangents, backend="auto", **flags):
    result, pull = jax.vjp(lambda f, *a: f(*a, backend=backend, **flags), layer, x, state)
    return result, pull(cotangents)


def inner(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return sum(np.vdot(np.float64(u), np.float64(v)) for u, v in pairs)


@cache
def built(name):
    return LAYERS[name]()


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "auto") for name in LAYERS]
    + [(name, backend) for name in ("gru", "slstm", "scattered") for backend in PORTABLE]
    + [(name, "xla") for name in ("reset before", "every lstm setting", "decaying")],
)
@given(seed=st.integers(0, 2**16), alive=st.sampled_from([0.3, 0.8, 1.0]))
def test_any_masks_resets_and_state_give_the_loops_values_and_slopes(name, backend, seed, alive):
    check_against_the_loop(built(name), backend, seed, alive)


@settings(max_examples=int(os.environ.get("NNLIB_COMBINATIONS", 8)))
@given(
    options=settings_of_a_step(),
    around=st.fixed_dictionaries({"remat": st.booleans(), "reverse": st.booleans()}),
    backend=st.sampled_from(["auto", *PORTABLE]),
    seed=st.integers(0, 2**16),
)
def test_all_settings_combine(options, around, backend, seed):
    check_against_the_loop(make(**options, **around), backend, seed, 0.8)


def check_against_the_loop(layer, backend, seed, alive):
    rng = np.random.default_rng(seed)
    x, state = normal(3, 7, 3, seed=seed), random_state(layer, 3)
    mask, reset = rng.random((3, 7)) < alive, rng.random((3, 7)) < 0.25
    cotangents = random_like((normal(3, 7, layer.output_size), state), seed)
    dirty = np.where(mask[..., None], x, np.nan)

    result, gradients = with_gradients(
        layer, dirty, state, cotangents, backend, mask=mask, reset=reset
    )

    # Layer norm over four units magnifies rounding.
    assert_close(result, run_batch(layer, x, state, mask, reset), 2e-4)
    point, direction = (layer, x, state), random_like((layer, x, state), seed + 1)

    def loss(t):
        moved = jax.tree.map(lambda p, d: np.float64(p) + t * np.float64(d), point, direction)
        return inner(run_batch(*moved, mask, reset), cotangents)

    slope = (loss(1e-7) - loss(-1e-7)) / 2e-7
    scale = np.sqrt(inner(gradients, gradients))
    assert inner(gradients, direction) == pytest.approx(slope, abs=1e-4 * scale)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
class TestPadding:
    X = np.float32([[2], [4], [2], [3]])

    def test_nan_padding_changes_no_value_and_no_gradient(self, kind):
        layer = make(kind, 1, **BOTH)
        state, padded = random_state(layer), np.float32([[2], [4], [2], [np.nan], [np.nan]])
        d_outputs, d_state = normal(5, 8), random_like(state)
        (alone, final), (d_layer, d_x, d_first) = with_gradients(
            layer, padded[:3], state, (d_outputs[:3], d_state)
        )
        pad = partial(np.pad, pad_width=((0, 2), (0, 0)))
        assert_close(
            with_gradients(layer, padded, state, (d_outputs, d_state), lengths=3),
            (pad(alone), final, d_layer, pad(d_x), d_first),
        )

    def test_length_zero_returns_the_given_state_exactly(self, kind):
        layer = make(kind, 1, **BOTH)
        state = random_state(layer)
        assert_close(layer(self.X, state, lengths=0), (np.zeros((4, 8)), state), 0)
        assert_close(layer(self.X[:0], state), (np.zeros((0, 8)), state), 0)

    def test_left_padding_equals_the_last_steps_alone(self, kind):
        layer = make(kind, 1, **BOTH)
        outputs, state = layer(self.X, mask=[0, 0, 1, 1])
        assert_close((outputs[2:], state), layer(self.X[2:]))
        assert not outputs[:2].any()

    def test_resets_equal_separate_sequences(self, kind):
        layer = make(kind, 1, **BOTH)
        separate = np.concatenate([layer(self.X[:2])[0], layer(self.X[2:])[0]])
        assert_close(layer(self.X, reset=[1, 0, 1, 0])[0], separate)

    @pytest.mark.parametrize("reverse", [False, True])
    def test_chunks_equal_the_whole(self, kind, reverse):
        layer, order = make(kind, 1, reverse=reverse), -1 if reverse else 1
        chunks, outputs, state = [self.X[:2], self.X[2:]], [], None
        for chunk in chunks[::order]:
            output, state = layer(chunk, state)
            outputs.append(output)
        assert_close((np.concatenate(outputs[::order]), state), layer(self.X))


@pytest.mark.parametrize("time_major", [False, True])
def test_steps_equal_the_sequence(time_major):
    layer, x = make("lstm", layers=2, time_major=time_major), normal(2, 4, 3)
    mask, reset = np.array([[1, 0, 1, 1], [1, 1, 1, 0]]), np.array([[0, 1, 0, 1], [0, 0, 1, 0]])
    first = state = random_state(layer, 2)
    outputs = []
    for t in range(4):
        output, state = layer.step(x[:, t], state, mask=mask[:, t], reset=reset[:, t])
        outputs.append(output)
    assert_close((np.stack(outputs, 1), state), run_batch(layer, x, first, mask, reset))
    assert_close(layer.step(x[0, 0], jax.tree.map(lambda a: a[0], first))[0], outputs[0][0])


def test_time_major_swaps_the_sequences_axes_but_not_the_states():
    layer, x, lengths = make("gru", time_major=True, **BOTH), normal(2, 5, 3), np.array([3, 5])
    state, reset = random_state(layer, 2), normal(2, 5) > 0.3
    outputs, final = layer(x.swapaxes(0, 1), state, lengths=lengths, reset=reset.T)
    expected = run_batch(layer, x, state, np.arange(5) < lengths[:, None], reset)
    assert_close((outputs.swapaxes(0, 1), final), expected)


def test_an_impossible_traced_length_spoils_only_its_own_sequence():
    layer, x = make("gru"), normal(3, 4, 3)
    outputs, state = map(np.asarray, layer(x, lengths=jnp.array([5, 2, -1])))
    assert np.isnan(outputs[::2]).all() and np.isnan(state[::2]).all()
    assert_close((outputs[1, :2], state[1]), layer(x[1, :2]))


@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_cell_sums_in_float32_when_the_input_is_bfloat16(backend, reverse):
    bias = np.float32([30, 30, np.arctanh(2**-7), 0.3])
    weights = nn.RecurrentWeights(np.zeros((1, 4), "f"), np.zeros((1, 4), "f"), bias)
    layer = nn.LSTM(weights=(weights,), reverse=reverse)
    # XLA's tanh reaches exactly 1 only in optimised code, as users have it.
    run = jax.jit(lambda f, x: f(x, backend=backend), compiler_options=OPTIMISED)
    outputs, state = run(layer, jnp.ones((4096, 1), jnp.bfloat16))
    assert outputs.dtype == jnp.bfloat16 and state.c.dtype == jnp.float32
    assert state.c.item() == pytest.approx(32, rel=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_mixed_precision_keeps_parameters_and_state_in_float32(dtype):
    layer, x = make("lstm"), normal(2, 6, 3, dtype=dtype)
    state = random_state(layer, 2)
    cotangents = normal(2, 6, 4, dtype=dtype), random_like(state)
    got = (outputs, final), (d_layer, d_x, _) = with_gradients(layer, x, state, cotangents)
    wide = jax.tree.map(np.float32, (x, state, cotangents))
    assert_close(got, with_gradients(layer, *wide), 8 * float(jnp.finfo(dtype).eps))
    assert outputs.dtype == d_x.dtype == dtype
    assert {a.dtype for a in jax.tree.leaves((final, d_layer))} == {np.dtype("float32")}


@pytest.mark.parametrize("batch", [1, 2])
def test_float64_is_exact_to_its_own_rounding(batch):
    with jax.enable_x64():
        layer, x = make("lstm", dtype=jnp.float64), normal(batch, 5, 3, dtype=np.float64)
        state, on = random_state(layer, batch), np.ones((batch, 5), bool)
        assert_close(layer(x, state), run_batch(layer, x, state, on, ~on), 1e-13)
        remat = replace(layer, remat=True)
        cotangents = normal(batch, 5, 4, dtype=np.float64), state
        expected = with_gradients(layer, x, state, cotangents, "reference")[1]
        assert_close(with_gradients(remat, x, state, cotangents)[1], expected, 1e-13)
