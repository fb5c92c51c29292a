import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear_oracle import assert_close
from recurrent_oracle import normal

import nnlib as nn


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_layer_norm_standardises_rows_whose_squares_overflow_float16(dtype):
    layer = nn.LayerNorm(gain=normal(5, seed=0), bias=normal(5, seed=1))
    x = (1000 * normal(2, 3, 5)).astype(dtype)
    x[0, 0] = 7  # No variance.
    rows = x.astype(float)
    expected = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    assert layer(x).dtype == dtype
    assert_close(layer(x), expected * layer.gain + layer.bias, 4 * jnp.finfo(dtype).eps)


def test_an_eps_of_zero_is_refused():
    with pytest.raises(ValueError, match="LayerNorm needs eps above 0"):
        nn.LayerNorm.init(jax.random.key(0), 3, eps=0)
