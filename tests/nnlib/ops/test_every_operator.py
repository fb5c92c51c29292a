"""Each deterministic operator against NumPy or SciPy: values, derivatives, dtypes and `vmap`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operator_oracles import CASES, prepared

import nnlib as nn

every_operator = pytest.mark.parametrize("name", CASES)


def finite_differences(function, arrays, step=1e-6):
    gradients = [np.zeros_like(x) for x in arrays]
    for x, gradient in zip(arrays, gradients, strict=True):
        for at in np.ndindex(x.shape):
            centre = x[at]
            for sign in (1, -1):
                x[at] = centre + sign * step
                gradient[at] += sign * function(*arrays) / (2 * step)
            x[at] = centre
    return gradients


def test_every_operator_has_a_case_here_or_is_random():
    others = {name for name in nn.ops.__all__ if "random" in name or "dropout" in name}
    assert {*CASES, *others, "noise", "zeroes"} == set(nn.ops.__all__)
    assert len(nn.ops.__all__) == 114


class TestEagerAndJit(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_values_match_the_oracle(self):
        for name, case in CASES.items():
            function, arrays = prepared(name)
            actual = self.variant(function)(*(jax.device_put(x) for x in arrays))
            expected = np.asarray(case.oracle(*arrays), np.float32)
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, err_msg=name, strict=True)


@every_operator
def test_float64_value_and_both_modes_match_finite_differences(name):
    case, (function, arrays) = CASES[name], prepared(name)
    rng, expected = np.random.default_rng(1), case.oracle(*arrays)
    cotangent = rng.normal(size=np.shape(expected))
    tangents = [rng.normal(size=x.shape) for x in arrays]
    if case.slope is None:
        gradients = finite_differences(lambda *xs: np.sum(case.oracle(*xs) * cotangent), arrays)
    else:
        gradients = [case.slope * cotangent]

    @jax.jit
    def run(arrays, tangents, cotangent):
        return *jax.jvp(function, arrays, tangents), jax.vjp(function, *arrays)[1](cotangent)

    with jax.enable_x64():
        value, forward, backward = jax.device_get(run(arrays, tangents, cotangent))
    np.testing.assert_allclose(value, expected, 1e-11, 1e-11, strict=True)
    chex.assert_trees_all_close(list(backward), gradients, rtol=1e-6, atol=1e-6)
    directional = sum(map(np.vdot, gradients, tangents))
    np.testing.assert_allclose(np.vdot(forward, cotangent), directional, 1e-6, 1e-6)


@every_operator
def test_half_precision_keeps_its_dtype_and_accuracy(name):
    function, arrays = prepared(name)
    expected, dtypes = CASES[name].oracle(*arrays), (jnp.bfloat16, jnp.float16)
    halves = [[x.astype(dtype) for x in arrays] for dtype in dtypes]
    results = jax.jit(lambda halves: [function(*each) for each in halves])(halves)
    for dtype, actual in zip(dtypes, results, strict=True):
        assert actual.dtype == dtype
        # The inputs are exact. Products round once more before a bias is added.
        tolerance = float(jnp.finfo(dtype).eps) * np.abs(expected).max()
        np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=tolerance)


@every_operator
def test_vmap_equals_a_loop(name):
    function, first = prepared(name)
    second = prepared(name, seed=1)[1]
    actual = jax.jit(jax.vmap(function))(*map(np.stack, zip(first, second, strict=True)))
    np.testing.assert_allclose(actual, [function(*first), function(*second)], 1e-5, 1e-5)


HAND_WRITTEN = ["cdiv", "pow", "logsumexp", "logdet", "layer_norm", "huber_distance"]


@pytest.mark.parametrize("name", [*HAND_WRITTEN, "pickneglogsoftmax", "sparsemax_loss"])
def test_hand_written_rules_have_the_right_second_derivative(name):
    function, arrays = prepared(name)
    direction = [np.random.default_rng(1).normal(size=x.shape) for x in arrays]
    gradient = jax.grad(lambda arrays: jnp.sum(jnp.sin(function(*arrays))))
    with jax.enable_x64():
        run = jax.jit(lambda arrays: jax.jvp(gradient, (arrays,), (direction,)))
        (ahead, _), (behind, _), (_, actual) = (
            jax.device_get(run([x + step * d for x, d in zip(arrays, direction, strict=True)]))
            for step in (1e-6, -1e-6, 0)
        )
    expected = [(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True)]
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)
