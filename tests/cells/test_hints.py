"""Calls as people would write them for PyTorch or Flax are told what nnlib wants."""

import jax
import numpy as np
import pytest
from recurrent_oracle import make

import nnlib as nn

KEY, X = jax.random.key(0), np.ones((2, 5, 3), np.float32)
PADDED = nn.Padded(np.zeros((2, 5), int), np.array([5, 2]))
CRF = nn.CRF(transitions=np.eye(3), start=np.ones(3), end=np.ones(3))


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda: nn.LSTM.init(8, 16), "LSTM.init needs a key as its first argument, .* got 8"),
        (lambda: nn.Linear.init(0, 8, 16), "a key as its first"),
        (lambda: nn.GRU.init(KEY, 8, 16, 2), "only key, input_size, hidden_size by .* layers"),
        (lambda: CRF.decode(X, [5, 2]), "CRF.decode takes only scores by .* lengths, mask"),
        (lambda: nn.optim.adam(0.1, weight_decay=0.1), "Use adamw"),
        (lambda: nn.dropout(KEY, X, rate=0.1), "For rate, say p"),
    ],
)
def test_a_call_from_another_library_is_told_the_right_form(slip, words):
    with pytest.raises(TypeError, match=words):
        slip()


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda: CRF.loss(X, PADDED), "labels to be one array, .* Padded .* its .values"),
        (lambda: nn.pickneglogsoftmax(X, PADDED), "Padded .* its .values"),
        (lambda: nn.linear_attention((X, X), X, X), "q to be one array"),
        (lambda: make("gru")(X, np.ones((1, 2, 4), "f")), "swap the first two axes"),
        (lambda: make("gru")(X, lengths=[2] * 5), r"\[2\], .* of 5 steps \(time is axis 1\)"),
    ],
)
def test_an_array_in_another_librarys_form_is_told_the_right_one(slip, words):
    with pytest.raises((TypeError, ValueError), match=words):
        slip()


def test_a_packed_sequence_is_told_about_lengths():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="PackedSequence .* the padded batch and lengths="):
        make("gru")(torch.nn.utils.rnn.pack_padded_sequence(torch.ones(5, 2, 3), [5, 2]))


def test_a_name_from_another_library_is_told_ours():
    with pytest.raises(AttributeError, match="Use nn.pickneglogsoftmax"):
        nn.CrossEntropyLoss()
    assert not hasattr(nn, "anything_else")


def test_an_error_with_another_cause_is_left_as_it_is():
    def step(x, state):
        raise TypeError("the user's own")

    with pytest.raises(TypeError, match="^the user's own"):
        nn.scan(step, X[:, 0], X, reverse=True)
