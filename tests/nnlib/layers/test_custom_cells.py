"""Layers of a user's own cell: its parameters, its backward pass and its odd values."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import (
    DECAYING,
    assert_close,
    make,
    normal,
)

import cells
import nnlib as nn

KEY = jax.random.key(0)


def test_a_cell_without_recurrence_has_no_recurrent_matrix_and_no_such_product():
    layer = nn.Recurrent.init(KEY, DECAYING, 3, 4)
    assert layer.weights[0].recurrent is None and layer.output_size == 4
    assert {name: v.shape for name, v in layer.weights[0].parameters.items()} == {
        "decay": (4,),
        "shift": (4,),
    }
    gradient = jax.jit(jax.grad(lambda f: f(normal(2, 5, 3), backend="xla")[0].sum()))
    # The inputs' product, and the gradients of its two operands.
    assert gradient.lower(layer).as_text().count("dot_general") == 3


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_hand_written_backward_pass_gives_the_parameters_gradients_in_their_order(backend):
    def update(memory, x, *, scale, add):
        return scale * memory + x + add, memory

    def backward(memory, x, *, scale, add):
        return lambda d: (scale * d[0] + d[1], d[0], memory * d[0], 10 * d[0])

    def gradient(**rule):
        parameters = dict.fromkeys(["scale", "add"], jax.nn.initializers.normal(1.0))
        layer = nn.Recurrent.init(KEY, nn.Cell(update, [None], parameters=parameters, **rule), 3, 4)
        found = jax.grad(lambda f: f(normal(2, 5, 3), backend=backend)[0].sum())(layer)
        return found.weights[0].parameters

    derived = gradient()
    assert_close(gradient(backward=backward), derived | {"add": 10 * derived["add"]})


def test_a_hand_written_backward_pass_may_give_a_plain_zero_but_not_too_few():
    def gradient(pull):
        cell = nn.Cell(lambda m, a, b: (m + a, m), [None, None], backward=lambda *_: pull)
        layer = nn.Recurrent.init(KEY, cell, 3, 4)
        return jax.grad(lambda f: f(normal(3, 3))[0].sum())(layer).weights[0].bias

    assert gradient(lambda d: (d[0] + d[1], d[0], 0.0)).tolist() == [3] * 4 + [0] * 4
    assert gradient(lambda d: (d[0] + d[1], None, d[0])).tolist() == [0] * 4 + [3] * 4
    with pytest.raises(ValueError, match="3 gradients.* but gave 2"):
        gradient(lambda d: d)


def test_an_update_may_round_its_results():
    cell = nn.Cell(lambda m, a: (m + a, (m + a).astype(jnp.bfloat16)), ["tanh"])
    layer, x = nn.Recurrent.init(KEY, cell, 3, 4), normal(2, 5, 3)
    got, expected = (
        jax.grad(lambda f, b=b: f(x, backend=b)[0].sum())(layer) for b in ("auto", "reference")
    )
    assert_close(got, expected, 0.02)


@pytest.mark.parametrize("backend", ["auto", "xla", "reference"])
def test_a_cell_that_is_infinite_only_on_padding_has_the_gradients_of_the_live_steps(backend):
    def update(memory, x, *, scale):
        return memory + jnp.sqrt(scale * scale * x * x), memory + jnp.log(x * x)

    cell = nn.Cell(update, [None], parameters={"scale": jax.nn.initializers.ones})
    layer, x = nn.Recurrent.init(KEY, cell, 3, 4, bias=False), normal(4, 3)

    @jax.jit
    def gradient(x, mask):
        return jax.grad(lambda f: f(x, mask=mask, backend=backend)[0].sum())(layer)

    assert_close(gradient(x, np.arange(4) > 1), gradient(x[2:], None))


def test_a_layer_with_parameters_can_be_pickled_and_copied():
    layer, x = make("decaying"), normal(5, 3)
    for again in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert jax.tree.structure(again) == jax.tree.structure(layer)
        assert_close(again(x), layer(x), 0)


def test_weights_must_hold_what_the_cell_names():
    (weights,), x = make("decaying").weights, normal(2, 5, 3)
    with pytest.raises(ValueError, match=r"parameters named \['decay', 'shift'\], but got \[\]"):
        cells.recur(DECAYING, weights._replace(parameters=None), x)
    with pytest.raises(ValueError, match=r"recurrent to be None"):
        cells.recur(DECAYING, weights._replace(recurrent=normal(4, 8)), x)
    with pytest.raises(ValueError, match=r"weights.initial of shape \[4\]"):
        cells.recur(DECAYING, weights._replace(initial=normal(5)), x)
    with pytest.raises(TypeError, match="names to initializers"):
        nn.Cell(DECAYING.update, DECAYING.gates, parameters={"decay": 1.0})


@pytest.mark.parametrize("backend", ["auto", "xla", "reference"])
def test_a_nearly_closed_gate_keeps_its_logarithm(backend):
    cell = nn.Cell(lambda memory, gate: (memory, jnp.log(gate)), ("sigmoid",))
    bias = np.float32([-60, -20, -3, 5])
    weights = nn.RecurrentWeights(np.zeros((3, 4), "f"), np.zeros((4, 4), "f"), bias)
    outputs, _ = nn.Recurrent(weights=(weights,), cell=cell)(normal(2, 3), backend=backend)
    assert_close(outputs[-1], -np.logaddexp(0, -np.float64(bias)))
