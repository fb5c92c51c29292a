"""Where the kernel is used, and that programs which cannot hold it still work."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_jobs import cpu_kernels
from recurrent_oracle import assert_close, make, normal

pytestmark = pytest.mark.cpu_kernel

LAYER, X = make("lstm", bidirectional=True), normal(3, 5, 3)


def loss(x, backend="auto"):
    return jnp.sin(LAYER(x, lengths=[5, 0, 2], backend=backend)[0]).sum()


EXPECTED = jax.jit(jax.value_and_grad(lambda x: loss(x, "reference")))


@pytest.mark.parametrize(
    ("function", "kernels"), [(loss, {"forward"}), (jax.grad(loss), {"forward", "backward"})]
)
def test_auto_runs_the_kernel_and_no_loop(function, kernels):
    lowered = jax.jit(function).lower(X)
    assert LAYER.backend_for(X).name == "native"
    assert cpu_kernels(lowered) == kernels and "stablehlo.while" not in lowered.as_text()


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_an_exported_program_holds_no_kernel_and_one_loop_for_each_pass(backend):
    exported = jax.export.export(jax.jit(jax.value_and_grad(partial(loss, backend=backend))))(X)
    assert "@nnlib_" not in exported.mlir_module()
    assert exported.mlir_module().count("stablehlo.while") == 2 * LAYER.directions
    assert_close(exported.call(X), EXPECTED(X))


def test_a_back_end_that_is_named_runs_or_raises():
    per_example = jax.jit(jax.vmap(jax.grad(partial(loss, backend="native"))))
    assert cpu_kernels(per_example.lower(X[None])) == {"forward", "backward"}
    with pytest.raises(ValueError, match="needs a CPU, but this is compiled for tpu"):
        per_example.trace(X[None]).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("setting", [jax.debug_nans, jax.disable_jit, jax.enable_x64])
def test_jaxs_global_settings_change_nothing(setting):
    expected = EXPECTED(X)
    with setting(True):
        assert_close(jax.value_and_grad(loss)(X), expected)


def test_a_float64_state_goes_to_xla():
    with jax.enable_x64(True):
        state = jax.tree.map(np.float64, LAYER.initial_state(3))
        assert_close(LAYER(X, state), LAYER(X, state, backend="xla"), 0)
        with pytest.raises(ValueError, match="float32, not float64"):
            LAYER(X, state, backend="native")


def test_vmaps_over_weights_may_be_nested_or_empty():
    layers = jax.tree.map(lambda w: normal(2, 3, *w.shape), LAYER)

    def mapped(backend):
        return jax.jit(jax.vmap(jax.vmap(jax.grad(lambda f: f(X, backend=backend)[0].sum()))))

    assert_close(mapped("native")(layers), mapped("reference")(layers), 2e-4)
    none = mapped("native")(jax.tree.map(lambda w: w[:0], layers))
    assert none.weights[0].bias.shape == (0, 3, 16)


def test_a_pullback_from_an_exported_program_runs_in_this_one():
    value, pull = jax.export.export(jax.jit(lambda x: jax.vjp(loss, x)))(X).call(X)
    assert_close((value, pull(1.0)), EXPECTED(X))


def test_an_export_serves_any_batch_and_length():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 3"), X.dtype)
    assert_close(jax.export.export(jax.jit(lambda x: LAYER(x)))(shape).call(X), LAYER(X))


def test_an_export_of_vmap_serves_any_number_of_batches_or_layers():
    (n,), xs = jax.export.symbolic_shape("n"), normal(2, *X.shape)
    layers = jax.tree.map(lambda w: normal(2, *w.shape), LAYER)
    over_layers = jax.vmap(jax.grad(lambda layer: layer(X)[0].sum()))
    for function, given in (jax.vmap(jax.grad(loss)), xs), (over_layers, layers):
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct((n, *a.shape[1:]), a.dtype), given)
        assert_close(jax.export.export(jax.jit(function))(types).call(given), function(given), 2e-4)
