"""The linear recurrent layers' gradients, compiled to machine code for an H100."""

import jax
import jax.numpy as jnp
import pytest
from gpu_compiler import compile_for, loop_launches

import nnlib as nn

pytestmark = pytest.mark.gpu_compile

STEPS = 256


@pytest.mark.parametrize(
    ("layer", "launches_a_step"), [(nn.RGLRU, 0), (nn.LRU, 0), (nn.MLSTM, 2), (nn.GatedDeltaNet, 3)]
)
def test_no_loop_runs_once_for_each_step(layer, launches_a_step):
    def loss(layer, x, lengths):
        return jnp.sin(layer(x, lengths=lengths)[0]).sum()

    weights = jax.eval_shape(lambda: layer.init(jax.random.key(0), 64, 64))
    x, lengths = jax.ShapeDtypeStruct((4, STEPS, 64), "bfloat16"), jax.ShapeDtypeStruct((4,), "i")
    program = compile_for("H100", jax.grad(loss, (0, 1)), weights, x, lengths)
    assert loop_launches(program.executable) <= launches_a_step * STEPS
