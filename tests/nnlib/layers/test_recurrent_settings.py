"""Initialisation, noise, and the errors for bad settings and arguments."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, make, normal, random_state

import nnlib as nn

KEY = jax.random.key(0)


def test_initialisation_is_pytorchs_unless_told_otherwise():
    leaves = jax.tree.leaves(nn.GRU.init(KEY, 25, 25, bidirectional=True))
    assert all(0.18 < np.abs(leaf).max() <= 0.2 for leaf in leaves)
    assert len({float(leaf.ravel()[0]) for leaf in leaves}) == 6
    constant = jax.nn.initializers.constant
    lstm = nn.LSTM.init(KEY, 1, 2, init=constant(3), bias_init=constant(0.5), forget_bias=1)
    assert lstm.weights[0].bias.tolist() == [1.5] * 2 + [0.5] * 6
    assert (lstm.weights[0].input == 3).all() and (lstm.weights[0].recurrent == 3).all()


def test_the_repr_is_a_summary():
    layer = make("lstm", projection=2, dropout=0.5, layers=2)
    assert repr(layer) == (
        "LSTM(3 → 4, layers=2, dropout=0.5, projection=float32[4, 2], float32; 192 parameters)"
    )
    assert repr(jax.tree.map(lambda _: None, layer)) == "LSTM(dropout=0.5; 0 parameters)"


def test_dropout_acts_between_layers_and_only_with_a_key():
    layer, x = make("gru", layers=2, dropout=1.0), normal(2, 4, 3)
    outputs, state = layer(x, key=KEY)
    bottom, top = (nn.GRU(weights=(weights,)) for weights in layer.weights)
    assert_close((state[:, :1], outputs), (bottom(x)[1], top(np.zeros((2, 4, 4), "f"))[0]))
    assert_close(layer(x)[0], top(bottom(x)[0])[0])


@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_recurrent_dropout_differs_between_sequences_and_is_fixed_over_time(backend):
    # Each unit counts its steps, unless its own past is dropped.
    weights = nn.RecurrentWeights(
        np.zeros((1, 32), "f"), np.eye(32, dtype="f") / 2, np.ones(32, "f")
    )
    layer = nn.RNN(weights=(weights,), activation="relu", recurrent_dropout=0.5)
    outputs = np.asarray(layer(normal(8, 5, 1), key=KEY, backend=backend)[0])
    kept = outputs[:, -1:] > 1
    assert_close(outputs, np.where(kept, np.arange(1, 6)[:, None], 1))
    assert len(np.unique(kept, axis=0)) == 8 and 0.35 < kept.mean() < 0.65


@pytest.mark.parametrize("setting", ["recurrent_dropout", "zoneout"])
def test_noise_has_the_same_gradients_with_remat_as_in_a_plain_scan(setting):
    layer, x = make("lstm", reverse=True, **{setting: 0.4}), normal(2, 7, 3)

    def gradients(layer, backend):
        def loss(layer):
            return layer(x, key=KEY, lengths=[7, 4], backend=backend)[0].sum()

        return jax.jit(jax.grad(loss))(layer)

    assert_close(gradients(replace(layer, remat=True), "auto"), gradients(layer, "reference"))


@pytest.mark.parametrize("key", [KEY, None])
def test_zoneout_at_rate_one_never_changes_the_state(key):
    layer = make("lstm", zoneout=1.0)
    state = random_state(layer, 2)
    assert_close(layer(normal(2, 4, 3), state, key=key)[1], state, 0)


def test_zoneout_keeps_units_at_its_rate_in_training_and_blends_otherwise():
    layer, x = make("gru", zoneout=0.25), normal(200, 6, 3)
    outputs, final = map(np.asarray, layer(x, key=KEY))
    stayed = outputs[:, 1:] == outputs[:, :-1]
    assert stayed.mean() == pytest.approx(0.25, abs=0.03)
    assert (stayed[:, 1:] & stayed[:, :-1]).mean() == pytest.approx(0.25**2, abs=0.02)
    assert (final[:, 0] == outputs[:, -1]).all()
    state = random_state(layer, 200)
    _, stepped = replace(layer, zoneout=0.0).step(x[:, 0], state)
    assert_close(layer.step(x[:, 0], state)[1], 0.25 * state + 0.75 * stepped)


def test_zoneout_leaves_no_memory_stuck_at_minus_infinity():
    _, state = make("slstm", zoneout=0.3)(normal(2, 3, 3))
    assert all(np.isfinite(part).all() for part in jax.tree.leaves(state))


def test_layer_norm_has_finite_gradients_on_zero_input():
    layer = nn.LSTM.init(KEY, 3, 4, layer_norm=True, bias_init=jax.nn.initializers.zeros)
    gradients = jax.grad(lambda f, x: f(x)[0].sum(), (0, 1))(layer, np.zeros((2, 3, 3), "f"))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert gradients[0].weights[0].bias.any()


def test_backend_for_names_the_back_end_and_says_why():
    x = normal(2, 3, 3)
    assert make("lstm").backend_for(x[:1, :1]).name == "xla"
    assert str(make("lstm").backend_for(x[:0])) == "reference: the input is empty"


X, H = normal(2, 5, 3), np.zeros((2, 1, 4), "f")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(X[..., :2]), ValueError, r"x of shape \[..., 3\].* float32\[2, 5, 2\]"),
        (lambda f: f(X[0, 0]), ValueError, r"\[B, T, D\] or \[T, D\].* float32\[3\]"),
        (lambda f: f(X.astype("i")), TypeError, "x to be floating, but got int32"),
        (lambda f: f(X, (H[:1], H)), ValueError, r"state of shape \[2, 1, 4\].*\[1, 1, 4\]"),
        (lambda f: f(X, H), ValueError, r"state like LSTMState\(h=float32\[2, 1, 4\]"),
        (lambda f: f(X, (H, H.astype("f2"))), TypeError, "float32 or wider.*float16"),
        (lambda f: f(X, lengths=[6, 1]), ValueError, r"lengths in 0\.\.5, but got 6"),
        (lambda f: f(X, lengths=np.array([1, -1])), IndexError, "but got -1"),
        (lambda f: f(X, lengths=[1.0, 2.0]), TypeError, "lengths to be integers"),
        (lambda f: f(X, lengths=[1]), ValueError, r"lengths of shape \[2\]"),
        (lambda f: f(X, lengths=[1, 1], mask=X[..., 0]), ValueError, "lengths or mask"),
        (lambda f: f(X, mask=np.ones((5, 2))), ValueError, r"mask of shape \[2, 5\]"),
        (lambda f: f(X, reset=np.ones(5)), ValueError, r"reset of shape \[2, 5\]"),
        (lambda f: f(X, backend="cudnn"), ValueError, "LSTM needs backend to be one of.*cudnn"),
        (lambda f: f(X, backend="hopper"), ValueError, "bfloat16 or float16 input, not float32"),
        (lambda f: replace(f, reverse=True).step(X[:, 0]), ValueError, "forwards only"),
        (lambda f: f.inspect(X[..., :2]), ValueError, "LSTM.inspect needs x of shape"),
        (lambda f: f.step(X[:, 0], mask=[1]), ValueError, r"mask of shape \[2\]"),
        (lambda _: nn.GRU.init(KEY, 3, 4, heads=3), ValueError, r"heads to divide.*\(4\).* 3"),
        (lambda _: nn.GRU.init(KEY, 3, 4, gate_activation="Relu"), ValueError, "gate_activation"),
        (lambda _: nn.LSTM.init(KEY, 3, 4, bias=False, forget_bias=1), ValueError, "a bias to add"),
        (lambda _: nn.LSTM.init(KEY, 3, 0), ValueError, "hidden_size.* but got 0"),
        (lambda _: nn.LSTM.init(KEY, 3, 4, dropout=2), ValueError, "dropout between 0 and 1"),
        (lambda _: nn.LSTM.init(KEY, 3, 4, dtype=jnp.int32), TypeError, "floating dtype"),
        (
            lambda _: nn.GRU.init(KEY, 3, 4, peephole=True),
            TypeError,
            "GRU.init has no argument pee",
        ),
        (lambda _: nn.RNN.init(KEY, 3, 4, activation="elu"), ValueError, "activation.*'elu'"),
        (lambda _: nn.RNN.init(KEY, 3, 4, reverse=True, bidirectional=True), ValueError, "both"),
    ],
)
def test_bad_arguments_get_an_error_that_says_what_came_and_what_was_needed(call, error, message):
    with pytest.raises(error, match=message):
        call(make("lstm"))


@pytest.mark.parametrize("backend", ["auto", "xla", "reference"])
def test_a_nearly_closed_gate_keeps_its_logarithm(backend):
    cell = nn.Cell(lambda memory, gate: (memory, jnp.log(gate)), ("sigmoid",))
    bias = np.float32([-60, -20, -3, 5])
    weights = nn.RecurrentWeights(np.zeros((3, 4), "f"), np.zeros((4, 4), "f"), bias)
    outputs, _ = nn.Recurrent(weights=(weights,), cell=cell)(normal(2, 3), backend=backend)
    assert_close(outputs[-1], -np.logaddexp(0, -np.float64(bias)))


@pytest.mark.parametrize("noise", [{"zoneout": 0.35}, {"dropout": 0.35, "layers": 2}], ids=str)
def test_one_key_for_all_steps_fixes_recurrent_dropout_and_no_other_noise(noise):
    # Each unit's input is 1, or comes from the same unit below, and it has no memory.
    eye = np.eye(64, dtype="f")
    weights = (nn.RecurrentWeights(eye, 0 * eye, np.zeros(64, "f")),) * noise.get("layers", 1)
    rates = {name: rate for name, rate in noise.items() if name != "layers"}
    layer = nn.RNN(weights=weights, activation="relu", recurrent_dropout=0.5, **rates)

    def step(state, x):
        return layer.step(x, state, key=KEY)[::-1]

    xs = np.arange(1, 31, dtype="f")[:, None, None] + np.zeros((4, 64), "f")
    outputs = np.asarray(jax.lax.scan(step, layer.initial_state(4), xs)[1])
    held_back = outputs < xs
    assert held_back.mean() == pytest.approx(0.35, abs=0.03)
    assert (held_back[1:] & held_back[:-1]).mean() == pytest.approx(0.35**2, abs=0.03)


def test_steps_with_one_key_have_the_sequences_recurrent_dropout():
    layer, x, state = make("lstm", recurrent_dropout=0.5), normal(2, 3, 3), None
    for t in range(3):
        _, state = layer.step(x[:, t], state, key=KEY)
    assert_close(state, layer(x, key=KEY)[1])


@pytest.mark.parametrize(
    ("layer", "change", "message"),
    [
        (make("gru", bidirectional=True), {"reverse": True}, "GRU needs reverse or bidirectional"),
        (make("gru"), {"bidirectional": True}, "both directions"),
        (make("lstm"), {"zoneout": -0.1}, "zoneout between 0 and 1"),
        (make("rnn"), {"activation": "elu"}, "activation in"),
        (nn.Embedding(table=H[0]), {"padding_id": 0.5}, "padding_id to be an integer"),
        (nn.Attention(key_weight=H[0], kind="dot"), {"kind": "cosine"}, "kind to be"),
    ],
)
def test_replace_checks_the_settings_as_init_does(layer, change, message):
    with pytest.raises(ValueError, match=message):
        replace(layer, **change)


def test_dropout_with_one_layer_is_a_warning():
    with pytest.warns(UserWarning, match="does nothing with layers=1") as caught:
        nn.GRU.init(KEY, 3, 4, dropout=0.5)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="does nothing with layers=1"):
        replace(make("gru"), dropout=0.25)(X, key=KEY)


INITS = [(nn.LSTM, 3, 4), (nn.Linear, 3, 4), (nn.Attention, 3, 3), (nn.ConditionalGRU, 3, 4, 3)]


@pytest.mark.parametrize("sizes", [*INITS, (nn.Embedding, 3, 4)], ids=lambda s: s[0].__name__)
def test_any_initializer_combines_with_half_precision(sizes):
    init = partial(sizes[0].init, KEY, *sizes[1:], init=jax.nn.initializers.orthogonal())
    half, full = jax.jit(lambda: (init(dtype=jnp.bfloat16), init()))()
    assert {leaf.dtype for leaf in jax.tree.leaves(half)} == {jnp.dtype(jnp.bfloat16)}
    assert_close(half, full, 2**-8)


def test_layers_stacked_by_vmap_know_their_sizes_and_ask_for_vmap():
    lstm, linear, attention, decoder = (
        jax.tree.map(
            lambda w: np.zeros((7, *w.shape), "f"),
            jax.eval_shape(lambda s=s: s[0].init(KEY, *s[1:])),
        )
        for s in INITS
    )
    assert lstm.initial_state(2).c.shape == (2, 1, 4) and decoder.initial_state(2).shape == (2, 4)
    for call in lstm, lambda x: lstm.step(x[0]), linear, attention.prepare, decoder.prepare:
        with pytest.raises(ValueError, match="under jax.vmap"):
            call(X)
