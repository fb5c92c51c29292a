"""Layers inside the models of Equinox and Flax."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from recurrent_oracle import make, normal

import nnlib as nn


def squared_error(model, x):
    return jnp.mean((model(x) - x[..., :1]) ** 2)


def test_a_layer_trains_inside_an_equinox_module():
    class Model(eqx.Module):
        lstm: nn.LSTM
        head: eqx.nn.Linear

        def __call__(self, x):
            return jax.vmap(lambda x: jax.vmap(self.head)(self.lstm(x)[0]))(x)

    first = model = Model(make("lstm"), eqx.nn.Linear(4, 1, key=jax.random.key(0)))
    x = normal(4, 5, 3)

    @eqx.filter_jit
    def step(model):
        error, gradients = eqx.filter_value_and_grad(squared_error)(model, x)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.3 * g, gradients)), error

    errors = []
    for _ in range(60):
        model, error = step(model)
        errors.append(error)
    assert errors[-1] < errors[0] / 4
    assert all(a.any() for a in jax.tree.leaves(jax.tree.map(operator.ne, first.lstm, model.lstm)))


def test_a_layer_trains_inside_a_flax_nnx_model():
    # Flax NNX imports private names, so it can lag behind the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self):
            layers = make("gru"), nn.Linear.init(jax.random.key(0), 4, 1)
            self.gru, self.head = (nnx.data(jax.tree.map(nnx.Param, each)) for each in layers)

        def __call__(self, x):
            return self.head(self.gru(x)[0])

    model, x = Model(), normal(4, 5, 3)
    optimizer = nnx.Optimizer(model, optax.sgd(0.3), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        error, gradients = nnx.value_and_grad(squared_error)(model, x)
        optimizer.update(model, gradients)
        return error

    errors = [step(model, optimizer) for _ in range(60)]
    assert errors[-1] < errors[0] / 4
    assert (model.gru.weights[0].recurrent[...] != make("gru").weights[0].recurrent).all()
