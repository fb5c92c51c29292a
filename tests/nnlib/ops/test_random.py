"""Random arrays against SciPy's distributions, and the dropouts' masks and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import nnlib as nn

KEY, OTHER_KEY = jax.random.key(0), jax.random.key(1)
X = np.random.default_rng(0).normal(size=(200, 5, 6)).astype(np.float32)
# Each dropout, and the axes along which it shares a draw.
DROPOUTS = {
    "dropout": (nn.dropout, ()),
    "dropout_dim": (lambda key, x, p: nn.dropout_dim(key, x, -2, p), (1,)),
    "dropout_batch": (nn.dropout_batch, (1, 2)),
    "block_dropout": (nn.block_dropout, (0, 1, 2)),
}


@pytest.mark.parametrize(
    "draw, distribution",
    [
        (lambda key: nn.random_normal(key, [6000], 1.0, 2.0), stats.norm(1, 2)),
        (lambda key: nn.random_uniform(key, [6000], -1.0, 3.0), stats.uniform(-1, 4)),
        (lambda key: nn.random_gumbel(key, [6000], 1.0, 2.0), stats.gumbel_r(1, 2)),
        (lambda key: nn.noise(key, X.ravel(), 0.5) - X.ravel(), stats.norm(0, 0.5)),
    ],
    ids=["normal", "uniform", "gumbel", "noise"],
)
def test_draws_follow_their_distribution_and_their_key(draw, distribution):
    assert stats.kstest(np.asarray(draw(KEY)), distribution.cdf).pvalue > 1e-3
    assert_array_equal(draw(KEY), draw(KEY))
    assert not np.array_equal(draw(KEY), draw(OTHER_KEY))


def test_bernoulli_keeps_a_small_probability_in_half_precision():
    draws = np.asarray(nn.random_bernoulli(KEY, [100_000], 0.001, 3.0, jnp.bfloat16), float)
    assert set(draws) == {0, 3}
    assert stats.binomtest(np.count_nonzero(draws), draws.size, 0.001).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_rounding_never_gives_the_right_end(dtype):
    left, right = 1.0, 1 + 2 * float(jnp.finfo(dtype).eps)
    draws = nn.random_uniform(KEY, [1000], left, right, dtype)
    assert draws.dtype == dtype
    assert set(draws.tolist()) == {left, (left + right) / 2}
    assert set(nn.random_uniform(KEY, [1000], 2.0, 2.0, dtype).tolist()) == {2}


def test_draws_have_gradients_to_their_settings():
    def total(left, right):
        return nn.random_uniform(KEY, [1000], left, right).mean()

    assert_allclose(jax.jit(jax.grad(total, (0, 1)))(0.0, 2.0), [0.5, 0.5], atol=0.05)


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_shares_draws_along_its_axes_and_scales_value_and_gradient_alike(name):
    dropout, shared = DROPOUTS[name]

    @jax.jit
    def run(p):
        def once(key):
            value, pullback = jax.vjp(lambda x: dropout(key, x, p), X)
            return value, pullback(jnp.ones_like(X))[0]

        return jax.vmap(once)(jax.random.split(KEY, 100))

    values, factors = jax.device_get(run(0.75))
    assert set(np.unique(factors)) == {0, 4}
    assert_array_equal(values, X * factors)
    assert tuple(axis for axis in range(3) if not np.ptp(factors, axis + 1).any()) == shared
    draws = factors.max(tuple(axis + 1 for axis in shared))
    assert stats.binomtest(np.count_nonzero(draws), draws.size, 0.25).pvalue > 1e-3
    for p, factor in [(0.0, 1), (1.0, 0)]:
        values, factors = jax.device_get(run(p))
        assert (values == X * factor).all() and (factors == factor).all()
    assert np.isnan(run(1.5)[0]).all()


def test_without_a_key_x_itself_comes_back():
    x = jax.device_put(X)
    for operator in (nn.noise, *(dropout for dropout, _ in DROPOUTS.values())):
        assert operator(None, x, 0.5) is x


def test_a_dropped_infinity_is_zero():
    assert nn.dropout(KEY, np.array([np.inf, np.nan]), 1).tolist() == [0, 0]
