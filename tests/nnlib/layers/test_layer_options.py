"""What all layers over time have in common: documented options, batch axes, and their cell."""

import jax
import numpy as np
import pytest
from random_jobs import cpu_kernels
from recurrent_oracle import normal, random_like

import nnlib as nn
from nnlib.layers.options import Options

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "layer", [nn.LSTM, nn.GRU, nn.RNN, nn.Recurrent, nn.MinGRU, nn.RGLRU, nn.SLSTM]
)
def test_help_for_an_init_describes_every_option(layer):
    assert [
        name for name in Options.__annotations__ if f" {name}: " not in layer.init.__doc__
    ] == []


@pytest.mark.parametrize(
    ("layer", "sizes"), [(nn.GRU, (3, 4)), (nn.LRU, (3, 4)), (nn.ConditionalGRU, (3, 4, 5))]
)
def test_an_initial_state_may_have_several_batch_axes(layer, sizes):
    layer = layer.init(KEY, *sizes)
    assert layer.initial_state((2, 6)).shape == (2, 6, *layer.initial_state().shape)


def test_an_rglru_equals_its_public_cell_on_the_same_weights():
    layer, x = random_like(nn.RGLRU.init(KEY, 3, 4, bidirectional=True)), normal(2, 5, 3)
    plain = nn.Recurrent(cell=layer.cell, weights=layer.weights, bidirectional=True)
    # The same equations, perhaps fused in another order.
    np.testing.assert_allclose(layer(x)[0], plain(x)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LRU])
def test_a_step_refuses_what_a_call_refuses(layer):
    layer, x = layer.init(KEY, 3, 4), normal(2, 3)
    with pytest.raises(ValueError, match="step needs a mask .* not an additive one"):
        layer.step(x, mask=[0, -np.inf])
    with pytest.raises(TypeError, match="step needs x to be one array"):
        layer.step((x, x))


@pytest.mark.cpu_kernel
@pytest.mark.parametrize(("default", "kernels"), [("cpu", {"forward"}), ("gpu", set())])
def test_a_step_leaves_the_plain_scan_only_where_the_default_device_is_a_cpu(
    default, kernels, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: default)
    x = jax.ShapeDtypeStruct((11 + len(kernels), 3), "float32")  # No other test has traced this.
    layer = jax.eval_shape(lambda: nn.GRU.init(jax.random.key(0), 3, 4))
    assert cpu_kernels(jax.jit(nn.GRU.step).lower(layer, x)) == kernels
