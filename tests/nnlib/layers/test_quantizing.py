"""Layers with int8 matrices, against the float64 loop on the numbers that those stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_python
from hypothesis import given
from hypothesis import strategies as st
from random_jobs import cpu_kernels
from recurrent_oracle import assert_close, make, normal, random_state, run_batch

import nnlib as nn
from cells.quantized import Quantized, is_quantized

ROUNDED_ROWS = 2e-4  # The kernel also rounds `x` and `h`, to 16 bits of a row's largest.


def as_floats(tree):
    def floats(q):
        integers = np.asarray(q.values).transpose(0, 2, 1).reshape(-1, len(q.scale))[: q.rows]
        return integers * np.asarray(q.scale)

    return jax.tree.map(lambda x: floats(x) if is_quantized(x) else x, tree, is_leaf=is_quantized)


@given(seed=st.integers(0, 99), rows=st.sampled_from([1, 4, 7]))
def test_each_entry_moves_by_at_most_half_a_step_of_its_own_column(seed, rows):
    matrix = normal(rows, 4, seed=seed) * np.float32([1e-6, 0, 1, 1e6])
    quantized = Quantized.of(matrix)
    assert quantized.values.dtype == jnp.int8 and quantized.shape == matrix.shape
    assert (np.abs(as_floats(quantized) - matrix) <= np.abs(matrix).max(0) / 253).all()


@pytest.mark.parametrize(
    ("kind", "options", "backend", "tolerance"),
    [
        ("lstm", {"layers": 2, "bidirectional": True}, "xla", 2e-5),
        ("lstm", {"projection": 10, "peephole": True}, "auto", ROUNDED_ROWS),
        ("gru", {"reset_after": False, "reverse": True}, "auto", ROUNDED_ROWS),
        ("gru", {"heads": 2}, "auto", 2e-5),
        ("decaying", {}, "reference", 2e-5),
    ],
)
def test_a_quantized_layer_follows_the_loop(kind, options, backend, tolerance):
    layer, x = nn.quantize(make(kind, 7, 38, **options)), normal(3, 6, 7)
    state, mask, reset = random_state(layer, 3), normal(3, 6) < 1, normal(3, 6, seed=1) > 1
    got = layer(
        np.where(mask[..., None], x, np.nan), state, mask=mask, reset=reset, backend=backend
    )
    assert_close(got, run_batch(as_floats(layer), x, state, mask, reset), tolerance)


@pytest.mark.cpu_kernel
def test_wide_layers_and_single_steps_run_in_the_kernel_on_the_integers():
    layer, x = nn.quantize(make("rnn", 4200, 544)), normal(2, 4200) / 3
    lowered = jax.jit(nn.RNN.step).lower(layer, x)
    assert cpu_kernels(lowered) == {"forward"} and "dot_general" not in lowered.as_text()
    (w,) = as_floats(layer).weights
    assert_close(layer.step(x)[0], np.tanh(x @ w.input + w.bias), 2 * ROUNDED_ROWS)


@pytest.mark.cpu_kernel
def test_a_processor_without_byte_products_gives_the_same():
    script = f"""
import runpy
from cells.backends.native import host
host.FEATURES["avx512vnni"] = False
runpy.run_path({__file__!r})["test_a_quantized_layer_follows_the_loop"]("gru", {{}}, "native", 2e-4)
"""
    run_python("-c", script)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_sequence_and_no_other(value):
    layer, x = nn.quantize(make("gru", 5, 8)), normal(3, 4, 5)
    x[1, 2, 3], x[2] = value, 0
    outputs = np.asarray(layer(x)[0])
    assert np.isnan(outputs[1, 2:]).any() or value == np.inf
    assert_close(outputs[::2], as_floats(layer)(x[::2])[0], ROUNDED_ROWS)
    assert np.isnan(Quantized.of(np.float32([[value], [1]])).dequantize()).all()


def test_one_large_feature_does_not_hide_the_others():
    layer, x = make("gru", 5, 8), normal(2, 4, 5) * np.float32([1000, 1, 1, 1, 1])
    layer.weights[0].input[0] = 0
    layer = nn.quantize(layer)
    assert_close(layer(x), as_floats(layer)(x), 0.03)


def test_a_whole_model_keeps_its_other_leaves_and_saves_and_loads(tmp_path):
    model = {"embed": nn.Embedding(table=normal(9, 3)), "gru": make("gru"), "words": ["a", "b"]}
    model["head"] = nn.Linear(weight=normal(4, 2), bias=normal(2))
    quantized = nn.quantize(nn.quantize(model))
    assert quantized["embed"].table is model["embed"].table and quantized["words"] == ["a", "b"]

    def run(model):
        return model["head"](model["gru"](model["embed"](np.array([[1, 5, 8]])))[0])

    assert_close(run(quantized), run(model), 0.05)
    nn.save(path := tmp_path / "model.nn", quantized)
    for loaded in nn.load(path), nn.load(path, quantized):
        assert loaded["gru"].weights[0].input.values.dtype == jnp.int8
        assert_close(run(loaded), run(quantized), 0)


@pytest.mark.parametrize("layer", [make("lstm"), nn.Linear(weight=normal(3, 2), bias=None)])
def test_a_gradient_through_a_quantized_layer_is_an_error(layer):
    layer, x = nn.quantize(layer), normal(2, 5, 3)

    def output(x):
        return jax.tree.leaves(layer(x))[0].sum()

    with pytest.raises(TypeError, match="quantized layer is for inference"):
        jax.grad(output)(x)
    assert_close(jax.grad(lambda k: k * output(jax.lax.stop_gradient(k * x)))(1.0), output(x))


@pytest.mark.cpu_kernel
def test_a_linear_layer_multiplies_integers_unless_it_is_exported():
    layer = nn.quantize(nn.Linear(weight=normal(70, 45) / 8, bias=normal(45)))
    x, run = normal(2, 3, 70), jax.jit(jax.vmap(layer))
    expected = np.float64(x) @ as_floats(layer).weight + layer.bias
    assert cpu_kernels(run.lower(x)) == {"quantizedproduct"}
    assert_close(run(x), expected, ROUNDED_ROWS)
    assert_close(jax.export.export(run)(x).call(x), expected)


def test_a_model_with_nothing_to_quantize_is_refused():
    with pytest.raises(ValueError, match="quantize needs a model with a recurrent or a linear"):
        nn.quantize({"weight": normal(2, 2)})
