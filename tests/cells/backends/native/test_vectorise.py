"""Each operation that a cell may use, inside the kernel, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, normal
from scipy.special import expit, log_expit

import cells
import nnlib as nn

pytestmark = pytest.mark.cpu_kernel

EDGES = [0, 1, 1e-30, 1e-8, 0.3465, 0.3466, 9.1, 20, 86, 88.7, 88.8, 1e30, 3e38, np.inf, np.nan]
POINTS = np.float32([*EDGES, *np.geomspace(1e-6, 85, 2000)])
POINTS = np.concatenate([POINTS, -POINTS])
FUNCTIONS = {
    "exp": (jnp.exp, np.exp),
    "expm1": (jnp.expm1, np.expm1),
    "tanh": (jnp.tanh, np.tanh),
    "log": (jnp.log, np.log),
    "log1p": (jnp.log1p, np.log1p),
    "sigmoid": (jax.nn.sigmoid, expit),
    "log_sigmoid": (jax.nn.log_sigmoid, log_expit),
    "roots": (lambda x: jnp.sqrt(x) + jax.lax.rsqrt(x + 1), lambda x: np.sqrt(x) + (x + 1) ** -0.5),
    "powers": (lambda x: jnp.square(x) + (1 + abs(x)) ** -3, lambda x: x * x + (1 + abs(x)) ** -3),
    "clip": (lambda x: jnp.clip(x, -1, 2) * jnp.sign(x), lambda x: np.clip(x, -1, 2) * np.sign(x)),
    "flags": (lambda x: 1.0 * ((x >= 1) & ~(x == 20) | (x < -2)),) * 2,
}


def through_kernel(function, points):
    """A cell's one gate is its bias, so each unit evaluates `function` at one point."""
    cell = nn.Cell(lambda memory, x: (function(x), memory), (None,))
    zeros = np.zeros((len(points),) * 2, np.float32)
    weights = cells.RecurrentWeights(zeros[:1], zeros, points)
    return cells.recur(cell, weights, jnp.zeros((1, 1, 1)), backend="native")[1][1][0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_three_roundings_and_right_at_the_edges(name):
    function, oracle = FUNCTIONS[name]
    parts = [through_kernel(function, part) for part in np.split(POINTS, 10)]
    with np.errstate(all="ignore"):
        expected = oracle(np.float64(POINTS)).astype(np.float32)
    # XLA's threads flush subnormal numbers to zero.
    np.testing.assert_allclose(np.concatenate(parts), expected, rtol=3 * 2.0**-23, atol=3e-38)


@pytest.mark.parametrize(
    ("function", "points", "expected"),
    [
        (lambda x: (x > 0) * x, [-np.inf, np.nan, 2], [0, 0, 2]),
        (lambda x: x * (x > 0), [-np.inf, np.nan, 2], [0, 0, 2]),
        (lambda x: jnp.exp(x) / jnp.exp(x - 1), [-200, 200], [np.e, np.e]),
        (lambda x: jnp.exp(x) * jnp.exp(1 - x), [-200, 200], [np.e, np.e]),
        (lambda x: jnp.log(jnp.exp(x)), [-200, 200], [-200, 200]),
        (lambda x: jnp.sqrt(x**2), [-(2.0**80)], [2.0**80]),
    ],
)
def test_what_xla_rewrites_to_something_finite_is_finite_in_the_kernel(function, points, expected):
    assert_close(through_kernel(function, np.float32(points)), [np.array(expected)])


def layer_of(update):
    return nn.Recurrent.init(jax.random.key(0), nn.Cell(update, ("sigmoid", None)), 3, 4)


def test_a_derived_backward_pass_follows_custom_derivatives():
    def update(memory, forget, x):
        memory = forget * memory + jax.nn.softplus(x) - jax.nn.elu(memory) * jax.nn.gelu(x)
        return memory, jax.nn.relu(memory) + jax.lax.stop_gradient(x)

    def gradient(backend):
        return jax.jit(jax.grad(lambda layer: layer(normal(2, 5, 3), backend=backend)[0].sum()))

    assert_close(*(gradient(backend)(layer_of(update)) for backend in ("native", "reference")))


@pytest.mark.parametrize(
    ("function", "culprit"),
    [(jnp.sin, "sin"), (lambda x: x.astype(jnp.int32) / 2, "convert_element_type")],
)
def test_another_operation_sends_the_cell_to_xla_by_name(function, culprit):
    layer, x = layer_of(lambda memory, f, x: (f * memory, function(x))), normal(2, 5, 3)
    assert layer.backend_for(x).name == "xla" and culprit in layer.backend_for(x).reason
    with pytest.raises(ValueError, match=culprit):
        layer(x, backend="native")


def test_a_retraced_cell_sees_a_value_that_has_changed():
    scale = [1.0]
    layer, x = layer_of(lambda m, f, x: (f * m + x, scale[0] * m)), normal(3, 5, 3)
    layer(x, backend="native")
    scale[0] = 0.5
    assert_close(layer(x[:2], backend="native"), layer(x[:2], backend="reference"))


def test_a_cell_with_no_gradient_still_serves_for_inference():
    def update(memory, forget, x):
        return forget * memory + jax.pure_callback(np.sin, x, x), memory

    layer, x = layer_of(update), normal(2, 5, 3)
    assert_close(layer(x), layer(x, backend="reference"))
