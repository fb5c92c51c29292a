import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, normal

import nnlib as nn


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_linear_is_the_affine_map_in_the_inputs_dtype(batch, dtype):
    layer, x = (
        nn.Linear(weight=normal(5, 4), bias=normal(4, seed=1)),
        normal(*batch, 5, dtype=dtype),
    )
    assert layer(x).dtype == dtype
    assert_close(
        layer(x), np.float64(x) @ layer.weight + layer.bias, 8 * float(jnp.finfo(dtype).eps)
    )


def test_linear_starts_within_one_over_root_fan_in_and_names_a_wrong_width():
    layer = nn.Linear.init(jax.random.key(0), 16, 100)
    assert all(0.23 < np.abs(leaf).max() <= 0.25 for leaf in (layer.weight, layer.bias))
    with pytest.raises(ValueError, match=r"\[..., 16\], but got float32\[3\]"):
        layer(normal(3))
