"""`nn.scan` outside `jit`."""

import jax
import numpy as np

import nnlib as nn


def test_without_jit_the_step_sees_each_steps_numbers():
    seen = []

    def step(x, total):
        seen.append(float(x[0]))
        return total, total + x

    with jax.disable_jit():
        nn.scan(step, np.zeros(1, "f"), np.float32([[3, 5]]))
    assert seen == [3, 5]
