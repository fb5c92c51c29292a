"""Slips that people make on their first day get an error that names them, or NaN."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, make, normal

import nnlib as nn

KEY, X, LABELS = jax.random.key(0), normal(4, 5, 3), np.arange(4) % 2
GRU, LSTM, HEAD = make("gru"), make("lstm"), nn.Linear(weight=normal(4, 2), bias=normal(2))
ADDITIVE = np.where(X[..., 0] < 0, 0, -np.inf)
PADDED = nn.Padded(np.zeros((2, 2), int), np.array([2, 1]))


def fit(model):
    return nn.fit(model, lambda *_: 0.0, float, nn.optim.sgd(0.1), key=KEY, steps=1)


@pytest.mark.parametrize(
    ("slip", "kind", "words"),
    [
        (lambda: nn.LSTM(3, 4), TypeError, r"LSTM\.init\(key"),
        (lambda: dataclasses.replace(LSTM, layers=2), TypeError, r"LSTM\.init\(key"),
        (lambda: nn.LSTM.init(KEY, 3, 4, num_layers=2), TypeError, "LSTM.init .* say layers"),
        (lambda: nn.GRU.init(KEY, 3, features=4), TypeError, "say hidden_size"),
        (lambda: nn.GRU.init(KEY, 3, 4, bidirectinal=True), TypeError, "say bidirectional"),
        (lambda: nn.RNN.init(KEY, 3, 4, batch_first=True), TypeError, "first unless you pass"),
        (lambda: nn.MinGRU.init(KEY, 3, 4, colour=1), TypeError, "It takes key, .* remat"),
        (lambda: GRU(X, seq_lengths=[1] * 4, training=True), TypeError, "lengths. Dropout is on"),
        (lambda: nn.optim.adam(lr=0.1), TypeError, "adam .* say learning_rate"),
        (lambda: nn.softmax(X, dim=1), TypeError, "softmax .* say axis"),
        (lambda: HEAD(GRU(X)), TypeError, "one array.*unpack"),
        (lambda: HEAD(LSTM(X)[1]), TypeError, "one array.*LSTMState"),
        (lambda: nn.Embedding(table=X[0])(PADDED), TypeError, "one array.*Padded"),
        (lambda: nn.pickneglogsoftmax(HEAD(GRU(X)[1]), LABELS), ValueError, r"\(4, 4\) pairs"),
        (lambda: nn.hinge(X[:, 0], LABELS[:, None]), ValueError, r"\(4, 4\) pairs"),
        (lambda: GRU(X, mask=ADDITIVE), ValueError, "additive"),
        (lambda: nn.dropout(X, 0.5, KEY), TypeError, "key as its first"),
        (lambda: nn.optim.adam(GRU, 0.1), TypeError, "learning_rate.*GRU"),
        (lambda: fit({"head": HEAD, "depth": 3}), TypeError, "model/depth"),
    ],
)
def test_a_slip_is_named(slip, kind, words):
    with pytest.raises(kind, match=words):
        slip()


def test_what_cannot_be_checked_gives_nan():
    assert np.isnan(GRU(X, mask=jnp.asarray(ADDITIVE))[0]).any()
    decoder = nn.ConditionalGRU.init(KEY, 3, 4, 3)
    _, state = decoder.step(X[:, 0], None, decoder.prepare(X), mask=jnp.array([0, 0, -1e9, 0]))
    assert np.isnan(state[2]).all()
    assert np.isnan(nn.binary_log_loss(jnp.array([2.0, 0.5]), jnp.ones(2)))


def test_deliberate_calls_that_resemble_a_slip_still_work():
    every_pair = nn.pickneglogsoftmax(X[:, :1], LABELS[None])
    assert_close(every_pair, -jax.nn.log_softmax(X[:, 0])[:, LABELS])
    assert_close(nn.binary_log_loss(jnp.array([1 + 2e-7]), jnp.ones(1)), 0)
    lengths = [5, 3, 1, 0]
    assert_close(jax.jit(lambda n: GRU(X, lengths=n))(lengths), GRU(X, lengths=lengths))
