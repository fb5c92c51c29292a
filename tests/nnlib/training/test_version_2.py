"""Files of format version 2, which every later release must open whole.

Never rewrite them. If this fails because a class or field was renamed, teach `load` the old name.
"""

import collections
import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn

FOLDER = Path(__file__).with_name("version_2")


def values():
    return {
        "half": jnp.array([1.5, -2.0], jnp.bfloat16),
        "weak": jnp.asarray(0.25),
        "numpy": [np.array([[1, 2]], np.int64), np.float64(0.1), np.array([1j])],
        "numbers": (True, 10**30, 0.1, -float("inf"), 1 - 2j),
        "a/b~": jax.random.key(7, impl="threefry2x32"),
        "vocabulary": {"the": 0, "é": 1, "a": 2},
        "keys": [{1: "b", 0: "a"}, {("t", "h"): b"\xff"}],
        "empty": [None, (), {}, ""],
    }


def layers():
    key = jax.random.key(0)
    noise = {"dropout": 0.5, "recurrent_dropout": 0.25, "zoneout": 0.125, "remat": True}
    lstm = nn.LSTM.init(key, 1, 2, peephole=True, projection=1, time_major=True)
    return {
        "linear": nn.Linear.init(key, 1, 2),
        "embedding": nn.Embedding.init(key, 2, 1, sparse=True, padding_id=1),
        "lstm": lstm,
        "normed": nn.LSTM.init(key, 1, 2, layer_norm=True, reverse=True),
        "gru": nn.GRU.init(key, 1, 2, bidirectional=True, reset_after=False),
        "rnn": nn.RNN.init(key, 1, 2, layers=2, activation="relu", **noise),
        "attention": nn.Attention.init(key, 1, 2, kind="dot"),
        "decoder": nn.ConditionalGRU.init(key, 1, 2, 3),
        "optimizer": nn.optim.adam(0.1).init(jnp.zeros(2)),
        "state": lstm.initial_state(1),
        "padded": nn.Padded(jnp.zeros((1, 2)), jnp.zeros(1)),
    }


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Own:
    recurrent: nn.Recurrent
    tags: tuple = dataclasses.field(metadata={"static": True})


def own(tags=("a", "b"), activation=jnp.tanh):
    def update(memory, forget, new):
        memory = forget * memory + (1 - forget) * new
        return memory, activation(memory)

    return Own(nn.Recurrent.init(jax.random.key(0), nn.Cell(update, ("sigmoid", None)), 1, 2), tags)


def numbered(make):
    """Each leaf counts up from its own number, so that no two can change places unnoticed."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(make))
    return structure.unflatten(
        (100 * i + np.arange(leaf.size)).reshape(leaf.shape).astype(leaf.dtype)
        for i, leaf in enumerate(leaves)
    )


class Counter:
    """Gives 4.0 for ever, and says how often through the methods of Grain's iterators."""

    def __init__(self):
        self.given, self.position = 0, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.given, self.position = self.given + 1, self.position + 1
        return 4.0

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def run(path, steps, batches, optimizer=None):
    def loss(model, batch, key, state):
        return model["scale"] * (model["w"] - batch) ** 2, state + 1, {"calls": state}

    return nn.fit(
        {"w": jnp.zeros(()), "scale": 1.0},
        loss,
        batches,
        optimizer or nn.optim.sgd(0.25, momentum=0.5),
        key=jax.random.key(7),
        steps=steps,
        state=0,
        has_aux=True,
        frozen="scale",
        validate=lambda model: collections.OrderedDict(weight=model["w"], also=0),
        patience=3,
        every=1,
        checkpoint=path,
    )


def test_each_kind_of_value_opens():
    for like in None, values():
        assert repr(nn.load(FOLDER / "values.safetensors", like)) == repr(values())


def test_each_layer_opens_with_its_settings():
    expected = numbered(layers)
    for like in None, expected:
        loaded = nn.load(FOLDER / "layers.safetensors", like)
        jax.tree.map(np.testing.assert_array_equal, loaded, expected)
        assert jax.tree.structure(loaded) == jax.tree.structure(expected)


def test_layers_from_before_their_activations_were_settings_have_tanh_and_sigmoid():
    path = FOLDER / "layers.safetensors"
    for name in "lstm", "gru":
        layer = nn.load(path, under=name)
        assert (layer.activation, layer.gate_activation, layer.heads) == ("tanh", "sigmoid", 1)
        with pytest.raises(ValueError, match="activation is 'tanh', not 'relu'"):
            nn.load(path, dataclasses.replace(layer, activation="relu"), under=name)


def test_a_users_class_and_cell_open_and_are_checked():
    path, expected = FOLDER / "own.safetensors", numbered(own)
    jax.tree.map(np.testing.assert_array_equal, nn.load(path, expected), expected)
    with pytest.raises(ValueError, match="/tags is .*/recurrent/cell has other equations"):
        nn.load(path, numbered(lambda: own(("b", "a"), jnp.sin)))


def test_a_run_of_two_steps_resumes(tmp_path):
    path, batches = shutil.copy(FOLDER / "run.safetensors", tmp_path), Counter()
    with pytest.raises(ValueError, match="optimizer sgd"):
        run(path, 9, batches, nn.optim.adam(0.1))
    result = run(path, 9, batches)
    # The velocity is -8, -8, -4, 0.
    assert result.history.loss == [16, 4, 0, 1] and result.history.aux == {"calls": [0, 1, 2, 3]}
    assert result.history.validation["weight"] == {1: 2, 2: 4, 3: 5, 4: 5}
    assert (result.best, result.best_step) == ({"w": 2, "scale": 1.0}, 1)
    assert (batches.given, batches.position, result.state) == (2, 4, 4)
