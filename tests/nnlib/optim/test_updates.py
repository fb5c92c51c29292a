import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn


@pytest.mark.parametrize("form", [lambda gradient: gradient, nn.dense], ids=["sparse", "dense"])
def test_weight_decay_leaves_a_weight_of_minus_infinity(form):
    table = jnp.array([[-jnp.inf, 2.0], [0.0, 0.0]])
    gradient = form(nn.Scatter(table.shape, [0], [[0.0, 3.0]]))
    optimizer = nn.optim.adamw(0.1, weight_decay=0.5)

    updates, _ = optimizer.update(gradient, optimizer.init(table), table)

    # Adam's first direction is the gradient's sign.
    expected = [[-np.inf, 2 - 0.1 * (1 + 0.5 * 2)], [0, 0]]
    np.testing.assert_allclose(nn.apply_updates(table, updates), expected, rtol=1e-5)
