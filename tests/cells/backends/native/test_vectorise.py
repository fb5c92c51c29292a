"""Each operation that a cell may use, inside the kernel, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import assert_close, normal
from scipy.special import erf, erfc, expit, log_expit

import cells
import nnlib as nn

pytestmark = pytest.mark.cpu_kernel

EDGES = [0, 1, 1e-30, 1e-8, 0.3465, 0.3466, 9.1, 20, 86, 88.7, 88.8, 1e30, 3e38, np.inf, np.nan]
TIES = [0.49999997, 0.5, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1]
# The last two are within 10⁻⁸ of a multiple of π/2.
ANGLES = [np.pi / 2, np.pi, 99999, 100001, 1e7, 1e15, 1e22, 252.89820861816406, 16367173 * 2.0**72]
POINTS = np.float32([*EDGES, *TIES, *ANGLES, *np.geomspace(1e-6, 85, 2000)])
POINTS = np.concatenate([POINTS, -POINTS])
FUNCTIONS = {
    "exp": (jnp.exp, np.exp),
    "expm1": (jnp.expm1, np.expm1),
    "tanh": (jnp.tanh, np.tanh),
    "log": (jnp.log, np.log),
    "log1p": (jnp.log1p, np.log1p),
    "sin": (jnp.sin, np.sin),
    "cos": (jnp.cos, np.cos),
    "erf": (jax.lax.erf, erf),
    "erfc": (jax.lax.erfc, erfc),
    "floor": (jnp.floor, np.floor),
    "ceil": (jnp.ceil, np.ceil),
    "round_to_even": (jnp.round, np.round),
    "round_away": (jax.lax.round, lambda x: np.sign(x) * np.floor(abs(x) + 0.5)),
    "sigmoid": (jax.nn.sigmoid, expit),
    "log_sigmoid": (jax.nn.log_sigmoid, log_expit),
    "roots": (lambda x: jnp.sqrt(x) + jax.lax.rsqrt(x + 1), lambda x: np.sqrt(x) + (x + 1) ** -0.5),
    "powers": (lambda x: jnp.square(x) + (1 + abs(x)) ** -3, lambda x: x * x + (1 + abs(x)) ** -3),
    "clip": (lambda x: jnp.clip(x, -1, 2) * jnp.sign(x), lambda x: np.clip(x, -1, 2) * np.sign(x)),
    "flags": (lambda x: 1.0 * ((x >= 1) & ~(x == 20) | (x < -2)),) * 2,
}


def through_kernel(function, *points, parts=1):
    """A cell's gates are their biases, so each unit evaluates `function` at one point.

    Many points go in `parts`, because the weights grow as the square of their number.
    """
    cell = nn.Cell(lambda memory, *x: (function(*x), memory), (None,) * len(points))

    def run(part):
        zeros = np.zeros((part.shape[1], part.size), np.float32)
        weights = cells.RecurrentWeights(zeros[:1], zeros, part.ravel())
        return cells.recur(cell, weights, jnp.zeros((1, 1, 1)), backend="native")[1][1][0]

    return np.hstack([run(part) for part in np.hsplit(np.stack(points), parts)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_three_roundings_and_right_at_the_edges(name):
    function, oracle = FUNCTIONS[name]
    result = through_kernel(function, POINTS, parts=10)
    with np.errstate(all="ignore"):
        expected = oracle(np.float64(POINTS)).astype(np.float32)
    # XLA's threads flush subnormal numbers to zero.
    np.testing.assert_allclose(result, expected, rtol=3 * 2.0**-23, atol=3e-38)


def test_powers_are_within_three_roundings_for_any_size_of_result():
    rng = np.random.default_rng(0)
    bases = np.float32(np.exp(rng.normal(size=400) * rng.choice([1e-4, 0.3, 20], 400)))
    exponents = np.float32(rng.uniform(-86, 88, 400) / np.log(np.float64(bases)))
    expected = np.float64(bases) ** exponents
    np.testing.assert_allclose(through_kernel(jnp.power, bases, exponents), expected, 3 * 2.0**-23)


def test_powers_have_the_signs_and_special_cases_of_c():
    values = np.float32([0, 0.5, 1, 2, 3, 2.5, 2**24 - 1, 1e30, np.inf, np.nan])
    bases, exponents = (grid.ravel() for grid in np.meshgrid(*[[*values, *-values]] * 2))
    with np.errstate(all="ignore"):
        expected = np.float32([np.float64(x) ** y for x, y in zip(bases, exponents, strict=True)])
    # A bias of -0 would be lost in the gate's sum.
    result = through_kernel(
        lambda x, y, sign: (sign * x) ** y, abs(bases), exponents, np.copysign(np.float32(1), bases)
    )
    np.testing.assert_allclose(result, expected, rtol=3 * 2.0**-23, atol=3e-38)


@pytest.mark.parametrize(
    ("function", "points", "expected"),
    [
        (lambda x: (x > 0) * x, [-np.inf, np.nan, 2], [0, 0, 2]),
        (lambda x: x * (x > 0), [-np.inf, np.nan, 2], [0, 0, 2]),
        (lambda x: jnp.exp(x) / jnp.exp(x - 1), [-200, 200], [np.e, np.e]),
        (lambda x: jnp.exp(x) * jnp.exp(1 - x), [-200, 200], [np.e, np.e]),
        (lambda x: jnp.log(jnp.exp(x)), [-200, 200], [-200, 200]),
        (lambda x: jnp.exp(x) ** 0.01, [-200, 200], [np.e**-2, np.e**2]),
        (lambda x: jnp.exp(x) ** 0.0, [-np.inf], [1]),
        (lambda x: jnp.log(x**x), [0, 200], [0, 200 * np.log(200)]),
        (lambda x: jnp.sqrt(x**2), [-(2.0**80)], [2.0**80]),
    ],
)
def test_what_xla_rewrites_to_something_finite_is_finite_in_the_kernel(function, points, expected):
    assert_close(through_kernel(function, np.float32(points)), [np.array(expected)])


def layer_of(update):
    return nn.Recurrent.init(jax.random.key(0), nn.Cell(update, ("sigmoid", None)), 3, 4)


def with_custom_derivatives(memory, forget, x):
    memory = forget * memory + jax.nn.softplus(x) - jax.nn.elu(memory) * jax.nn.gelu(x)
    return memory, jax.nn.relu(memory) + jax.lax.stop_gradient(x)


def with_waves_and_powers(memory, forget, x):
    memory = forget**1.5 * jnp.cos(memory) + jnp.sin(x) * jnp.round(4 * x) + jnp.floor(x)
    return memory, forget**memory / 8 + 2**x / 8


def with_error_functions(memory, forget, x):
    memory = forget * jax.lax.erf(memory) + jax.nn.gelu(x, approximate=False)
    return memory, (memory - 1) ** jnp.int32(3) / 8


@pytest.mark.parametrize(
    "update", [with_custom_derivatives, with_waves_and_powers, with_error_functions]
)
def test_a_derived_backward_pass_equals_the_reference(update):
    def gradient(backend):
        return jax.jit(jax.grad(lambda layer: layer(normal(2, 5, 3), backend=backend)[0].sum()))

    assert_close(*(gradient(backend)(layer_of(update)) for backend in ("native", "reference")))


@pytest.mark.parametrize(
    ("function", "culprit"),
    [(jnp.arctan, "atan"), (lambda x: x.astype(jnp.int32) / 2, "convert_element_type")],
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
