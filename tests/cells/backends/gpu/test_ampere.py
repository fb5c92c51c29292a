"""The Ampere kernels themselves, run by Pallas's interpreter, which also looks for races."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_cases import (
    TOLERANCES,
    assert_matches_float64,
    assert_near,
    case,
    in_float64,
    new_enough,
    with_gradients,
)
from gpu_interpreter import Race, interpreted
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent_oracle import assert_close, random_like, run_batch, settings_of_a_step

pytestmark = new_enough
on_ampere = partial(interpreted, partial(with_gradients, "ampere"))


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "options"),
    [
        ("lstm", (5, 9, 128), "float32", {}),
        ("gru", (4, 3, 70), "bfloat16", {"bidirectional": True}),
        ("fed back", (3, 5, 20), "float16", {"learn_initial_state": True, "zoneout": 0.3}),
        ("slstm", (1, 1, 1), "float32", {"reverse": True}),
    ],
)
def test_values_match_the_oracle_and_gradients_the_float64_scan(kind, shape, dtype, options):
    arguments = layer, x, state, flags = case(kind, *shape, dtype, **options)
    got = on_ampere(*arguments)
    assert_near(got[0], run_batch(layer, x, state, **flags), TOLERANCES[dtype])
    assert_matches_float64(got, *arguments)
    if len(x) > 1:  # The first sequence is empty, so its state is not even rounded.
        assert_close(*jax.tree.map(lambda part: part[0], (got[0][1], state)), 0)


def test_the_forward_only_kernel_runs_an_ensemble_without_masks():
    layer, x, state, _ = case("lstm", 2, 8, 64, "float32")
    x, members = np.nan_to_num(x), [layer, random_like(layer, 1, 0.2)]
    ensemble = jax.tree.map(lambda *weights: np.stack(weights), *members)
    got = interpreted(jax.vmap(lambda f: f(x, state, backend="ampere")), ensemble)
    live = np.ones(x.shape[:2], bool)
    for n, member in enumerate(members):
        expected = run_batch(member, x, state, live, ~live)
        assert_near(jax.tree.map(lambda y, n=n: y[n], got), expected, TOLERANCES["float32"])


def test_float32_is_as_exact_as_tf32_at_any_magnitude():
    """Without a bias a relu RNN is homogeneous, so the sizes of its states are ours to choose."""
    layer, x, state, _ = case("rnn", 2, 3, 70, "float32", activation="relu", bias=False)
    x, (w,) = np.nan_to_num(x), layer.weights
    # Weights, states and gradients. Each sequence's state is of a size of its own.
    sizes = np.float32([[1, 1e-20, 1e20], [1, 1e20, 1e-24], [1e-12, 1e10, 1e3], [1e8, 1e-8, 1e-8]])
    rows = np.float32([1e6, 1, 1e-4])[:, None, None]

    def run(backend, sizes, x, state):
        scaled = replace(layer, weights=(w._replace(recurrent=sizes[0] * w.recurrent),))
        scaled = jax.tree.map(lambda weight: jnp.asarray(weight, x.dtype), scaled)
        (outputs, _), (_, d_x, d_state) = with_gradients(
            backend, scaled, sizes[1] * rows * x, sizes[1] * rows * state, {}, sizes[2]
        )
        return outputs, d_x, d_state

    def each(backend):
        return jax.vmap(partial(run, backend), (0, None, None))

    got = interpreted(each("ampere"), sizes, x, state)
    expected = in_float64(each("reference"), sizes, x, state)
    for index in np.ndindex(len(sizes), len(x)):
        pair = jax.tree.map(lambda y, index=index: y[index], (got, expected))
        assert_near(*pair, 2**-10)  # Two operands, each rounded to eleven bits.


@pytest.mark.parametrize(
    ("dtype", "missing"),
    [("bfloat16", 0), *(pytest.param("float32", n, marks=pytest.mark.gpu_compile) for n in (0, 1))],
)
def test_a_missing_barrier_is_caught(monkeypatch, dtype, missing):
    """A float32 step has two barriers, and a half-precision step has one."""
    from cells.backends.ampere import product

    synchronise, calls = product.synchronise, []

    def skipping(barrier):
        calls.append(barrier)
        if dtype == "float32" and (len(calls) - 1) % 2 != missing:
            synchronise(barrier)

    monkeypatch.setattr(product, "synchronise", skipping)
    layer, x, *_ = case("gru", 1, 1, 128, dtype)
    with pytest.raises(Race):
        interpreted(lambda x: layer(x, backend="ampere"), x)


@pytest.mark.gpu_compile
@pytest.mark.parametrize("seed", range(2))
@settings(max_examples=4)
@given(st.data())
def test_any_step_that_is_pointwise_after_one_product_matches_the_float64_scan(seed, data):
    kinds = [("lstm", "gru"), ("rnn", "slstm", "scattered", "fed back")][seed]
    options = data.draw(settings_of_a_step(kinds, head_sizes=(7, 42)))
    for unsupported in "layer_norm", "projection", "reset_after":
        options.pop(unsupported, None)
    options |= {"recurrent_dropout": 0.25, "reverse": data.draw(st.booleans())}
    shape = data.draw(st.integers(1, 6)), data.draw(st.integers(1, 10)), options.pop("hidden_size")
    layer, x, state, flags = case(options.pop("kind"), *shape, "float32", **options)
    flags = {name: flags[name] for name in data.draw(st.sets(st.sampled_from(list(flags))))}
    arguments = layer, np.nan_to_num(x), state, flags | {"key": jax.random.key(0)}
    assert_matches_float64(on_ampere(*arguments), *arguments, tolerance=1e-2)


@pytest.mark.gpu_compile
def test_peepholes_heads_and_both_kinds_of_noise_combine():
    options = {"peephole": True, "heads": 2, "zoneout": 0.3, "recurrent_dropout": 0.25}
    *arrays, flags = case("lstm", 4, 9, 70, "float32", learn_initial_state=True, **options)
    arguments = *arrays, flags | {"key": jax.random.key(0)}
    assert_matches_float64(on_ampere(*arguments), *arguments)


def test_saturated_gates_and_one_sequences_nan_harm_nothing_else():
    layer, x, state, flags = case("lstm", 3, 3, 8, "float32")
    x, flags = np.nan_to_num(x), {}
    x[0, 0], x[1, 0] = np.nan, 1e4
    got = on_ampere(layer, x, state, flags)
    expected = in_float64(partial(with_gradients, "reference"), layer, x, state, flags)
    rest = [jax.tree.map(lambda y: y[1:], (result, d[1:])) for result, d in (got, expected)]
    assert_near(*rest, TOLERANCES["float32"])
    assert np.isnan(got[0][0][0]).all()
