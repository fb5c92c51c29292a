"""Dropout between layers, recurrent dropout and zoneout."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from recurrent_oracle import assert_close, make, normal, random_like, random_state

import nnlib as nn

KEY = jax.random.key(0)


def test_dropout_acts_between_layers_and_only_with_a_key():
    layer, x = make("gru", layers=2, dropout=1.0), normal(2, 4, 3)
    outputs, state = layer(x, key=KEY)
    bottom, top = (nn.GRU(weights=(weights,)) for weights in layer.weights)
    assert_close((state[:, :1], outputs), (bottom(x)[1], top(np.zeros((2, 4, 4), "f"))[0]))
    assert_close(layer(x)[0], top(bottom(x)[0])[0])


def test_dropout_with_one_layer_is_a_warning():
    with pytest.warns(UserWarning, match="does nothing with layers=1") as caught:
        nn.GRU.init(KEY, 3, 4, dropout=0.5)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="does nothing with layers=1"):
        replace(make("gru"), dropout=0.25)(normal(2, 5, 3), key=KEY)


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


def test_steps_with_one_key_have_the_sequences_recurrent_dropout():
    layer, x, state = make("lstm", recurrent_dropout=0.5), normal(2, 3, 3), None
    for t in range(3):
        _, state = layer.step(x[:, t], state, key=KEY)
    assert_close(state, layer(x, key=KEY)[1])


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


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_zoneout_draws_the_same_on_every_back_end_and_under_vmap(backend):
    layer, x = make("lstm", zoneout=0.4, projection=3), normal(2, 2, 6, 3)
    keys, weights = jax.random.split(KEY), random_like(normal(2, 2, 6, 3))

    def run(backend):
        def loss(layer):
            return (
                jax.vmap(lambda x, k: layer(x, key=k, backend=backend)[0])(x, keys) * weights
            ).sum()

        return jax.jit(jax.value_and_grad(loss))(layer)

    assert_close(run(backend), run("reference"))


def test_zoneouts_draws_are_independent_between_units_and_between_h_and_memory():
    ((h, c, _),) = replace(make("lstm", 3, 32), zoneout=0.3).inspect(normal(40, 21, 3), key=KEY)
    stayed = np.concatenate([np.diff(h, axis=1) == 0, np.diff(c, axis=1) == 0], -1).reshape(-1, 64)
    assert stayed.mean() == pytest.approx(0.3, abs=0.01)
    # 800 draws give correlations with a deviation of 0.035.
    assert np.abs(np.corrcoef(stayed.T) - np.eye(64)).max() < 0.16
