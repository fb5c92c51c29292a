from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import expit

import cells


def gru(state, xw, su, b, final):
    (xr, xz, xn), (sr, sz, sn), (br, bz, bn) = (np.split(a, 3, -1) for a in (xw, su, b))
    r, z = expit(xr + sr + br), expit(xz + sz + bz)
    n = np.tanh(xn + (sn + bn) * r if final else xn + sn * r + bn)
    return n + z * (state - n)


def lstm_cell(cell, xw, su, b):
    f, i, g, _ = np.split(xw + su + b, 4, -1)
    return expit(f) * cell + expit(i) * np.tanh(g)


def lstm_output(cell, xw, su, b):
    return expit(np.split(xw + su + b, 4, -1)[3]) * np.tanh(cell)


MASKED = {
    "gru": (cells.gru_step, partial(gru, final=False), 3),
    "final gru": (partial(cells.gru_step, final=True), partial(gru, final=True), 3),
    "lstm_cell": (cells.lstm_cell, lstm_cell, 4),
}
OPERATORS = MASKED | {"lstm_output": (cells.lstm_output, lstm_output, 4)}


def operands(blocks, dtype=np.float32):
    """`su` and `b` broadcast, each in its own way."""
    rng, width = np.random.default_rng(0), 5 * blocks
    shapes = (2, 3, 5), (2, 3, width), (3, width), (width,)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("name", OPERATORS)
def test_value_is_the_formula_and_gradients_are_its_differences(name):
    operator, oracle, blocks = OPERATORS[name]
    args = operands(blocks, np.float64)
    with jax.enable_x64():
        np.testing.assert_allclose(operator(*args), oracle(*args), atol=1e-14)
        check_grads(jax.jit(operator), args, order=2, modes=["fwd", "rev"])


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1)])
def test_a_masked_row_keeps_its_state_whatever_its_input(name, shape):
    operator, oracle, blocks = MASKED[name]
    state, xw, su, b = operands(blocks)
    live = np.array([[1, 0, 1], [0, 1, 1]], bool)
    xw[~live] = np.nan
    result, pull = jax.vjp(partial(operator, mask=1.0 * live.reshape(shape)), state, xw, su, b)
    d_state, d_xw, d_su, d_b = map(np.asarray, pull(jnp.ones_like(result)))

    expected = np.where(live[..., None], oracle(state, xw, su, b), state)
    np.testing.assert_allclose(result, expected, atol=1e-6)
    assert (d_state[~live] == 1).all() and (d_xw[~live] == 0).all()
    assert np.isfinite(d_su).all() and np.isfinite(d_b).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_rounds_only_the_result(dtype):
    *arrays, b = operands(3)
    arrays = [a.astype(dtype) for a in arrays]
    result = cells.gru_step(*arrays, b)
    expected = gru(*(a.astype(np.float64) for a in (*arrays, b)), final=False)
    assert result.dtype == dtype
    rtol = float(jnp.finfo(dtype).eps) / 2
    np.testing.assert_allclose(np.float64(result), expected, rtol=rtol, atol=1e-6)


def test_no_gate_gradient_is_built_when_only_the_state_is_differentiated():
    args = operands(3)

    def program(argnums):
        return str(jax.make_jaxpr(jax.grad(lambda *a: cells.gru_step(*a).sum(), argnums))(*args))

    assert [program(a).count("concatenate") for a in (0, 1, (1, 2))] == [0, 1, 2]


def test_bad_operands_are_named():
    state, xw, su, b = operands(3)
    with pytest.raises(ValueError, match=r"lstm_cell .* 4H.* xw float32\[2, 3, 15\]"):
        cells.lstm_cell(state, xw, su, b)
    with pytest.raises(ValueError, match="broadcast"):
        cells.gru_step(state, xw, su[:2], b)
    with pytest.raises(ValueError, match=r"mask of shape \[2, 3\]"):
        cells.gru_step(state, xw, su, b, np.ones(5))
    with pytest.raises(TypeError, match="the state to be floating"):
        cells.gru_step(state.astype(int), xw, su, b)


def test_second_derivatives_are_right_in_a_scan_whose_other_step_is_a_constant():
    state, *rest = operands(3, np.float64)

    def looped(scale):
        def body(h, _):
            return cells.gru_step(h, *rest) * cells.gru_step(state * scale, *rest), None

        return jax.grad(lambda h: jax.lax.scan(body, h, length=2)[0].sum())(state)

    with jax.enable_x64():
        check_grads(jax.jit(looped), (0.7,), order=1)
