"""Both directions in one pass equal two layers of one direction, as a GPU runs them too."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, make, normal, random_like, random_state

from cells.backends.job import Target
from cells.transforms import sharding

MASK, RESET = normal(2, 3, 3) < np.array([0.8, -0.5])[:, None, None]
X = np.where(MASK[..., None], normal(3, 3, 3, seed=4), np.nan)


@pytest.fixture
def as_for_a_gpu():
    with mock.patch.object(sharding, "lowering_target", return_value=Target("cuda")) as target:
        yield
    assert target.called, "the program came from a cache"


def together(layer, x, state):
    return layer(x, state, mask=MASK, reset=RESET)


def apart(layer, x, state):
    def run(n):
        one = replace(layer, weights=(layer.weights[n],), bidirectional=False, reverse=n == 1)
        own = jax.tree.map(lambda part: part[:, n : n + 1], state)
        return one(x, own, mask=MASK, reset=RESET, backend="reference")

    (a, first), (b, second) = run(0), run(1)
    return jnp.dstack([a, b]), jax.tree.map(lambda *two: jnp.hstack(two), first, second)


def with_gradients(function, layer, *arguments):
    result, pull = jax.vjp(function, layer, *arguments)
    return function(layer, *arguments), result, pull(random_like(result))


@pytest.mark.parametrize(
    ("kind", "options"), [("lstm", {"time_major": True}), ("gru", {"remat": True})]
)
def test_a_gpus_stacked_directions_equal_two_layers(kind, options, as_for_a_gpu):
    layer = make(kind, bidirectional=True, **options)
    run, arguments = jax.jit(with_gradients, static_argnums=0), (layer, X, random_state(layer, 3))
    assert_close(run(together, *arguments), run(apart, *arguments))


def test_a_gpus_stacked_directions_keep_their_own_noise_under_vmap(as_for_a_gpu):
    layer = make("rnn", bidirectional=True, recurrent_dropout=0.4, zoneout=0.3)
    layers = jax.tree.map(lambda *two: np.stack(two), layer, random_like(layer))

    def gradients(backend):
        def loss(layer):
            return jnp.sin(layer(X, mask=MASK, key=jax.random.key(0), backend=backend)[0]).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss)))(layers)

    assert_close(gradients("xla"), gradients("reference"), 1e-4)


def test_directions_whose_weights_have_different_parts_run_apart():
    plain, normalised = (make("lstm", bidirectional=True, layer_norm=on) for on in (False, True))
    layer = replace(plain, weights=(plain.weights[0], normalised.weights[1]))
    assert_close(
        together(layer, X, random_state(layer, 3)), apart(layer, X, random_state(layer, 3))
    )
