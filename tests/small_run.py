"""A run of `fit` on two weights, in which noise, state and momentum all change each step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnlib as nn

KEY = jax.random.key(0)
MODEL = {"w": np.array([1.0, -2.0], np.float32)}
STATE = np.zeros(2, np.float32)
OPTIMIZER = optax.sgd(0.1, momentum=0.5)


def loss(model, batch, key, state):
    noise = jax.random.uniform(key, (2,))
    return jnp.sum((model["w"] - batch - noise - state) ** 2), 0.25 * model["w"]


def batches(step):
    return np.float32(step % 3)


def fit(**changes):
    arguments = {"model": MODEL, "loss": loss, "batches": batches, "optimizer": OPTIMIZER}
    return nn.fit(**arguments | {"key": KEY, "steps": 30, "state": STATE, "every": 10} | changes)


def assert_same_run(result, whole):
    assert result.step == whole.step and result.history.loss == whole.history.loss
    for part in "model", "optimizer_state", "state":
        jax.tree.map(np.testing.assert_array_equal, getattr(result, part), getattr(whole, part))
