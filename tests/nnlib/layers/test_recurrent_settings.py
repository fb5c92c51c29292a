"""Initialisation, and the errors for bad settings and arguments."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, make, normal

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
