import operator

import numpy as np
import pytest

import nnlib as nn


@pytest.mark.parametrize("op", [operator.pow, operator.floordiv, operator.mod])
def test_a_tensor_may_stand_on_either_side(op):
    tensor, array = nn.Scatter((2,), [1, 0, 1], [1.0, 5.0, 2.0]), np.array([5.0, 3.0])
    np.testing.assert_allclose(nn.dense(op(tensor, 2.0)), op(array, 2.0), rtol=1e-6)
    np.testing.assert_allclose(nn.dense(op(7.0, tensor)), op(7.0, array), rtol=1e-6)
