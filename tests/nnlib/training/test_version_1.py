"""Files that the first release wrote, which every later release must open whole.

Never rewrite them. If this fails because a field was renamed, teach `load` the old name.
"""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn

FOLDER = Path(__file__).with_name("version_1")


def values():
    return {
        "half": jnp.array([1.5, -2.0], jnp.bfloat16),
        "weak": jnp.asarray(0.25),
        "numpy": [np.array([[1, 2]], np.int64), np.float64(0.1), np.array([1j])],
        "numbers": (True, 10**30, 0.1, -float("inf"), 1 - 2j),
        "a/b~": jax.random.key(7, impl="threefry2x32"),
    }


def layers_and_optimizers():
    key = jax.random.key(0)
    layers = {
        "linear": nn.Linear.init(key, 1, 2),
        "embedding": nn.Embedding.init(key, 2, 1),
        "lstm": nn.LSTM.init(key, 1, 2, peephole=True, projection=1),
        "normed": nn.LSTM.init(key, 1, 2, layer_norm=True),
        "gru": nn.GRU.init(key, 1, 2, bidirectional=True),
        "rnn": nn.RNN.init(key, 1, 2, layers=2),
        "attention": nn.Attention.init(key, 1, 2, kind="dot"),
        "decoder": nn.ConditionalGRU.init(key, 1, 2, 3),
    }
    optimizers = {
        "sgd": nn.optim.sgd(0.1, momentum=0.9),
        "adagrad": nn.optim.adagrad(0.1),
        "rmsprop": nn.optim.rmsprop(0.1, centered=True, momentum=0.9),
        "adam": nn.optim.adam(0.1),
        "adamw": nn.optim.adamw(0.1),
        "clip": nn.optim.clip_by_global_norm(1.0),
    }
    states = {name: each.init(jnp.zeros(2)) for name, each in optimizers.items()}
    return {"layers": layers, "optimizers": states, "state": layers["lstm"].initial_state(1)}


def numbered(like):
    """Each leaf counts up from its own number, so that no two can change places unnoticed."""
    leaves, structure = jax.tree.flatten(like)
    return structure.unflatten(
        (100 * i + np.arange(leaf.size)).reshape(leaf.shape).astype(leaf.dtype)
        for i, leaf in enumerate(leaves)
    )


def run(path, steps):
    def loss(model, batch, key, state):
        return (model["w"] - batch) ** 2, state + 1

    return nn.fit(
        {"w": 0.0},
        loss,
        lambda step: 4.0,
        nn.optim.sgd(0.25, momentum=0.5),
        key=jax.random.key(7),
        steps=steps,
        state=0,
        validate=lambda model: {"weight": model["w"]},
        checkpoint=path,
    )


def test_each_kind_of_value_opens():
    assert repr(nn.load(FOLDER / "values.safetensors", values())) == repr(
        jax.tree.map(lambda leaf: leaf, values())
    )


def test_each_layer_and_optimizer_opens():
    like = jax.eval_shape(layers_and_optimizers)
    loaded = nn.load(FOLDER / "layers.safetensors", like)
    jax.tree.map(np.testing.assert_array_equal, loaded, numbered(like))


def test_a_run_of_two_steps_resumes(tmp_path):
    result = run(shutil.copy(FOLDER / "run.safetensors", tmp_path), 4)
    # The velocity is -8, -8, -4, 0.
    assert result.history.loss == [16, 4, 0, 1]
    assert result.history.validation == {"weight": {1: 2, 2: 4, 3: 5, 4: 5}}
    assert result.state == 4


def test_without_like_each_container_is_a_dict():
    loaded = nn.load(FOLDER / "values.safetensors")
    assert loaded["numbers"] == {"0": True, "1": 10**30, "2": 0.1, "3": -np.inf, "4": 1 - 2j}
    assert loaded["a/b~"] == values()["a/b~"]
    assert nn.load(FOLDER / "run.safetensors", under="model") == {"w": 4}


def test_damage_is_still_found(tmp_path):
    data = (FOLDER / "values.safetensors").read_bytes()
    (tmp_path / "file").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ValueError, match="checksum"):
        nn.load(tmp_path / "file", values())
