import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from random_jobs import evaluate, random_job
from recurrent_oracle import assert_close, drawn, normal

import nnlib as nn
from cells.backends import parallel
from cells.backends.timeline import Timeline


def gated(memory, forget, constant, output, *, scale):
    memory = jnp.where(forget > 0.3, forget * memory / (1 + scale**2), -memory) + constant
    return memory, output * jnp.tanh(memory)


# One gate has only a bias, and `h` is not the memory.
GATED = nn.Cell(
    gated,
    ("sigmoid", None, "tanh"),
    inputs=(0, 2),
    recurrent=(),
    initial=0.5,
    parameters={"scale": jax.nn.initializers.ones},
)


def make(cell, **options):
    return drawn(nn.Recurrent.init, cell, 3, 4, **options)


def with_update(new_memory):
    return nn.Cell(lambda m, gate: (new_memory(m, gate), m), (None,), recurrent=())


@settings(max_examples=2)
@given(switches=st.tuples(*[st.booleans()] * 4), steps=st.integers(1, 9))
@example((True, True, True, True), 7)
def test_all_steps_at_once_equal_one_after_another(switches, steps):
    layer_norm, learned, time_major, reverse = switches
    layer = make(GATED, layer_norm=layer_norm, learn_initial_state=learned)
    job = random_job(layer, Timeline(int(not time_major), reverse), steps, 4, alive=0.0)
    got = evaluate(job, (parallel, jnp.float32), options={})
    assert_close(got, evaluate(job, options={}), 1e-4)


@pytest.mark.parametrize(("layer", "platform"), [(nn.MinGRU, "cuda"), (nn.RGLRU, "tpu")])
def test_an_accelerator_runs_a_diagonal_layer_without_a_loop(layer, platform):
    weights = jax.eval_shape(lambda: layer.init(jax.random.key(0), 3, 4))
    gradient = jax.jit(jax.grad(lambda layer, x: layer(x, mask=x[..., 0] > 0)[0].sum(), (0, 1)))
    lowered = gradient.trace(weights, normal(2, 5, 3)).lower(lowering_platforms=(platform,))
    assert "stablehlo.while" not in lowered.as_text()


@pytest.mark.parametrize(
    "new_memory",
    [
        lambda m, gate: m * m * gate,
        lambda m, gate: gate / m,
        lambda m, gate: jnp.where(m > 0, m, gate),
        lambda m, gate: jnp.sign(m) + gate,
        lambda m, gate: jax.lax.stop_gradient(m) * gate,
        lambda m, gate: jax.nn.relu(m + gate),
    ],
)
def test_a_cell_that_is_not_linear_is_refused(new_memory):
    with pytest.raises(ValueError, match="not linear in the old one"):
        make(with_update(new_memory))(normal(2, 5, 3), backend="parallel")
