import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, make, normal

import cells


@pytest.mark.parametrize("cell", [cells.LSTM, cells.GRU])
def test_the_hand_written_backward_pass_is_the_derived_one(cell):
    values, cotangents = normal(5, 6), tuple(normal(2, 6, seed=1))
    assert_close(cell.backward(*values)(cotangents), jax.vjp(cell.update, *values)[1](cotangents))


@pytest.mark.parametrize(
    "mix",
    [
        jax.nn.softmax,
        lambda x: x - x.mean(),
        lambda x: x[..., ::-1],
        lambda x: jnp.roll(x, 1, -1),
        lambda x: jnp.cumsum(x, -1),
        jnp.sort,
        lambda x: x * x[0, 0],
        lambda x: x + jnp.arange(x.shape[-1]),
        lambda x: x @ jnp.ones((x.shape[-1],) * 2),
    ],
)
def test_equations_that_mix_units_are_refused(mix):
    with pytest.raises(ValueError, match="to be pointwise"):
        cells.Cell(lambda memory, gate: (memory, mix(gate)), ["tanh"])


def test_ordinary_pointwise_functions_are_accepted():
    def update(memory, gate):
        return jnp.where(gate > 0, jax.nn.gelu(memory), jnp.clip(gate, -1, 1)), jax.nn.softplus(
            gate
        )

    assert cells.Cell(update, [None]).gates == (None,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gates": ["elu"]}, "gates drawn from"),
        ({"inputs": [1]}, "inputs to list"),
        ({"inputs": []}, "inputs to list"),
        ({"recurrent": [0, 0]}, "recurrent to list"),
        ({"initial": np.zeros(3)}, "initial to be a number"),
        ({"update": lambda memory, gate: gate}, r"return \(memory, h\)"),
    ],
)
def test_a_malformed_cell_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        cells.Cell(**{"update": lambda memory, gate: (memory, gate), "gates": ["tanh"]} | arguments)


def test_recur_names_weights_and_masks_that_do_not_fit():
    (weights,), x = make("lstm").weights, normal(2, 5, 3)
    with pytest.raises(ValueError, match=r"weights.input of shape \[3, 3 \* H\].*\[3, 16\]"):
        cells.recur(cells.GRU, weights, x)
    with pytest.raises(TypeError, match="boolean mask"):
        cells.recur(cells.LSTM, weights, x, mask=x[..., 0])
