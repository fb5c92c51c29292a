"""Ties, kinks, masks, extreme values, bad indices and empty axes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from recurrent_oracle import OPTIMISED, scratch_bytes
from scipy import special

import nnlib as nn


def optimised(function):
    """Large reductions then go to a library with arithmetic of its own."""
    return jax.jit(function, compiler_options=OPTIMISED)


def value_and_gradients(function, *arrays, jit=jax.jit):
    """The cotangent is 1, 2, 3, ... over the finite results."""

    def run(*arrays):
        value, pullback = jax.vjp(function, *arrays)
        ramp = jnp.arange(1, value.size + 1, dtype=value.dtype).reshape(value.shape)
        return value, *pullback(jnp.where(jnp.isfinite(value), ramp, 0))

    return jax.device_get(jit(run)(*(np.asarray(x, np.float32) for x in arrays)))


def pooled(x, ksize, is_valid):
    return nn.maxpooling2d(x[..., None], ksize, (1, 1), is_valid)[..., 0]


LN2, TINY = np.log(2), np.finfo(np.float32).tiny
# The function, its arguments, then the value and each gradient.
# fmt: off
EDGES = {
    "abs at 0": (nn.abs, [[0, -2]], [0, 2], [0, -2]),
    "rectify at 0 and NaN": (nn.rectify, [[0, 2, nan]], [0, 2, nan], [0, 2, 0]),
    "elu at 0": (lambda x: nn.elu(x, 0.5), [[0, 1e4, -1e4]], [0, 1e4, -0.5], [0.5, 2, 0]),
    "softsign at 0": (nn.softsign, [0], 0, 1),
    "sqrt at 0": (nn.sqrt, [0], 0, inf),
    "min": (nn.min, [[1, nan, 1], [1, 1, nan]], [1, nan, nan], [0, 0, 0], [1, 0, 0]),
    "max": (nn.max, [[1, nan, 1], [1, 1, nan]], [1, nan, nan], [0, 0, 0], [1, 0, 0]),
    "emax tie": (lambda *xs: nn.emax(xs), [0, 1, 1], 1, 0, 1, 0),
    "max_dim tie": (nn.max_dim, [[0, 1, 1]], 1, [0, 1, 0]),
    "min_dim tie": (nn.min_dim, [[1, 0, 0]], 0, [0, 1, 0]),
    "pow at 0": (nn.pow, [[0, 0, 0, -2], [0, 1, 2, 3]], [1, 0, 0, -8], [0, 2, 0, 48],
        [0, 0, 0, nan]),
    "cdiv of tiny numbers": (nn.cdiv, [1e-25, 1e-25], 1, 1e25, -1e25),
    "logsumexp masked": (lambda *xs: nn.logsumexp(xs), [[-inf, 0], [-inf, -inf]], [-inf, 0],
        [0, 2], [0, 0]),
    "logsumexp shifted": (lambda *xs: nn.logsumexp(xs), [1e4, 1e4], 1e4 + LN2, 0.5, 0.5),
    "logsumexp_dim masked": (lambda x: jnp.maximum(nn.logsumexp_dim(x), -9), [[-inf, -inf]], -9,
        [0, 0]),
    "logdet underflow": (nn.logdet, [1e-30 * np.eye(2)], 2 * np.log(1e-30), 1e30 * np.eye(2)),
    "logdet overflow": (nn.logdet, [[[0, -1e30], [1e30, 0]]], 2 * np.log(1e30),
        [[0, -1e-30], [1e-30, 0]]),
    "moment near overflow": (lambda x: nn.moment_elems(x, 9), [np.full(1024, 1e4)], 1e36,
        np.full(1024, 9e32 / 1024)),
    "softmax masked": (nn.softmax, [[1e4, -inf, 1e4]], [0.5, 0, 0.5], [-0.5, 0, 0.5]),
    "log_softmax restricted": (lambda x: nn.log_softmax(x, [0, 2, 2]), [[1e4, nan, 1e4]],
        [-LN2, -inf, -LN2], [-1, 0, 1]),
    "sparsemax masked": (nn.sparsemax, [[1e8, -inf, 1e8, 0]], [0.5, 0, 0.5, 0], [-1, 0, 1, 0]),
    "sparsemax_loss masked": (lambda x: nn.sparsemax_loss(x, np.array([True, False, False])),
        [[1e4, -inf, 1e4]], 0.25, [-0.5, 0, 0.5]),
    "cross-entropy masked": (lambda x: nn.pickneglogsoftmax(x, 0), [[1e4, -inf, 1e4]], LN2,
        [-0.5, 0, 0.5]),
    "constrained_softmax underflow": (nn.constrained_softmax,
        [[1e4, -1e4, -1e4, -inf], [0.5, 1, inf, 1]], [0.5, 0.25, 0.25, 0],
        [0, -0.125, 0.125, 0], [-1.5, 0, 0, 0]),
    "constrained_softmax zero bound": (nn.constrained_softmax, [[-1e4, 0, -inf], [0, 1, 0]],
        [0, 1, 0], [0, 0, 0], [-1, 0, 0]),
    "constrained_softmax huge mask": (nn.constrained_softmax, [[0, -1e30, -1e30], [0.5, 0.4, 0.4]],
        [0.5, 0.25, 0.25], [0, -0.125, 0.125], [-1.5, 0, 0]),
    "l2_norm of zero": (nn.l2_norm, [[0, 0]], 0, [0, 0]),
    "weight_norm of zero": (nn.weight_norm, [[0, 0], 2], [0, 0], [0, 0], 0),
    "std of a constant": (nn.std_elems, [np.full(7, 1e4 + 0.1)], 0, np.zeros(7)),
    "layer_norm of a constant": (nn.layer_norm, [[0.1] * 3, [1, 1, 1], [4, 5, 6]], [4, 5, 6],
        [-1e8, 0, 1e8], [0, 0, 0], [1, 2, 3]),
    "l1_distance tie": (nn.l1_distance, [[1, 3], [1, 1]], 2, [0, 1], [0, -1]),
    "huber_distance near 0": (nn.huber_distance, [[1e-9], [0]], 5e-19, [1e-9], [-1e-9]),
    "binary_log_loss saturated": (nn.binary_log_loss, [[0, 1], [1, 1]], -np.log(TINY), [0, -1],
        [-np.log(TINY), np.log(TINY)]),
    "hinge kink": (lambda x: nn.hinge(x, 0), [[1, 0, 2, -inf]], 2, [-1, 0, 1, 0]),
    "pairwise_rank_loss kink": (nn.pairwise_rank_loss, [2, 1], 0, 0, 0),
    "poisson_loss counts": (nn.poisson_loss, [0, 2], 1 + LN2, -1, 0),
    "kmax_pooling ties": (lambda x: nn.kmax_pooling(x, 2), [[-0.0, 0, 5]], [0, 5], [1, 0, 2]),
    "maxpooling2d ties": (lambda x: pooled(x, (2, 2), True), [[[0, 1], [1, 1]]], [[1]],
        [[0, 1], [0, 0]]),
    "argmax without gradient": (lambda x: nn.argmax(x, straight_through=False), [[1, 1]], [1, 0],
        [0, 0]),
    "assign ignores x": (nn.assign, [[nan, inf], 3], [3, 3], [0, 0], 3),
    "assign to nothing": (nn.assign, [np.zeros((0, 2)), [1, 2]], np.zeros((0, 2)),
        np.zeros((0, 2)), [0, 0]),
    "scale_gradient is exact": (lambda x: nn.scale_gradient(x, 1e30), [1e-9], 1e-9, 1e30),
}
# fmt: on


@pytest.mark.parametrize("edge", EDGES)
def test_value_and_gradients_at_an_edge_are_those_worked_by_hand(edge):
    function, arguments, *expected = EDGES[edge]
    for actual, wanted in zip(value_and_gradients(function, *arguments), expected, strict=True):
        assert actual.shape == np.shape(wanted)
        assert_allclose(actual, wanted, rtol=1e-5)


def test_padding_never_takes_the_gradient_from_a_masked_entry():
    gradient = jax.jit(jax.grad(lambda x: pooled(x, (1, 3), False).sum()))(jnp.full((1, 3), -inf))
    assert_array_equal(gradient, [[2, 1, 0]])


def test_pow_has_no_nan_from_a_derivative_that_is_not_taken():
    assert jax.jvp(lambda x: nn.pow(x, 3.0), (-2.0,), (1.0,))[1] == 12
    assert jax.grad(nn.pow, 1)(0.0, -1.0) == 0


def test_values_outside_a_domain_give_nan_or_infinity():
    matrices = np.array([[[1, 2], [2, 4]], [[0, 1], [1, 0]]], np.float32)
    assert_array_equal(nn.logdet(matrices), [-inf, nan])
    assert not np.isfinite(nn.inverse(matrices[0])).all()
    x = np.array([[0, 0, 0], [0, 0, -inf], [0, 0, 0], [0, nan, 0], [-inf] * 3, [0, 0, 0]])
    u = np.array([[0.3] * 3, [0.4] * 3, [-0.1, 1, 1], [1] * 3, [1] * 3, [0.4] * 3])
    assert_allclose(nn.constrained_softmax(x, u), [[nan] * 3] * 5 + [[1 / 3] * 3], 1e-6)
    assert_allclose(nn.sparsemax(x[3:]), [[nan] * 3] * 2 + [[1 / 3] * 3], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_bounds_that_sum_to_one_within_rounding_are_the_result(dtype):
    x = np.random.default_rng(0).normal(size=3001).astype(dtype)
    u = np.full(3001, 1 / 3001, dtype)
    value, gradient = value_and_gradients(lambda x: nn.constrained_softmax(x, u), x)
    assert_allclose(value, u, atol=float(np.finfo(dtype).eps) * 8)
    assert np.isfinite(gradient).all()


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


SHIFT_INVARIANT = {
    "softmax": (nn.softmax, lambda x: special.softmax(x, -1)),
    "log_softmax": (nn.log_softmax, lambda x: special.log_softmax(x, -1)),
    "cross-entropy": (
        lambda x: nn.pickneglogsoftmax(x, 3),
        lambda x: -special.log_softmax(x, -1)[:, 3],
    ),
    "std": (lambda x: nn.std_dim(x, -1), lambda x: x.std(-1)),
    "layer_norm": (
        lambda x: nn.layer_norm(x, np.ones(4096), np.ones(4096)),
        lambda x: standardised(x) + 1,
    ),
}


@pytest.mark.parametrize("name", SHIFT_INVARIANT)
def test_optimised_code_keeps_its_accuracy_far_from_zero(name):
    function, oracle = SHIFT_INVARIANT[name]
    x = np.round(np.random.default_rng(0).normal(size=(16, 4096)) * 1024) / 1024
    value, gradient = value_and_gradients(function, x + 1e4, jit=optimised)
    assert_allclose(value, oracle(x), rtol=1e-5, atol=1e-6)
    unshifted = value_and_gradients(function, x, jit=optimised)[1]
    assert_allclose(gradient, unshifted, atol=2e-5 * np.abs(unshifted).max())


def test_optimised_code_keeps_nan_and_exact_zeros():
    x = np.full((16, 4096), 1e4 + 0.1, np.float32)
    x[0, 77] = nan

    def reductions(x):
        row, top = x[1], x[1, 0]
        elementwise = nn.rectify(-x), nn.max(x, row) - row, nn.min(x, row) - row
        return (
            *(nn.sum_cols(each) for each in elementwise),
            nn.max_dim(x) - top,
            nn.min_dim(x) - top,
            nn.maxpooling2d(x[..., None], (1, 4096), (1, 1))[:, 0, 0] - top,
            nn.std_dim(x, 1),
            nn.hinge(x, 0, 0.0),
            nn.huber_distance(x, row),
            nn.binary_log_loss(x - row, 0 * row),
            nn.sparsemax(x)[:, 0] - 1 / 4096,
            nn.constrained_softmax(x, row)[:, 0] - 1 / 4096,
        )

    assert_array_equal(optimised(reductions)(x), [[nan] + [0] * 15] * 12)


def test_cross_entropy_needs_no_more_scratch_memory_than_optax():
    scores, labels = jax.ShapeDtypeStruct((2000, 32_000), np.float32), np.zeros(2000, np.int32)

    def scratch(loss):
        return scratch_bytes(jax.value_and_grad(lambda *a: loss(*a).mean()), scores, labels)

    assert scratch(nn.pickneglogsoftmax) <= scratch(optax.softmax_cross_entropy_with_integer_labels)


seeds, spreads = st.integers(0, 2**32), st.sampled_from([0, 1e-3, 1, 30, 3e3])


@given(seeds, spreads, st.sampled_from([0, 1e4]))
def test_sparsemax_matches_the_sorting_algorithm(seed, spread, shift):
    x = (np.random.default_rng(seed).normal(size=(3, 5000)) * spread + shift).astype(np.float32)
    ranked = -np.sort(-x.astype(float))
    threshold = ((ranked.cumsum(-1) - 1) / np.arange(1, 5001)).max(-1, keepdims=True)
    expected = np.maximum(x - threshold, 0)
    assert_allclose(nn.sparsemax(x), expected, atol=1e-5 * expected.max())


@given(seeds, spreads, st.sampled_from([1.01, 2, 50]))
def test_constrained_softmax_matches_capping_one_entry_at_a_time(seed, spread, room):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=200) * spread).astype(np.float32)
    u = (rng.dirichlet(np.ones(200)) * room).astype(np.float32)
    capped = np.zeros(200, bool)
    while True:
        weights = special.softmax(np.where(capped, -inf, x.astype(float)))
        expected = np.where(capped, u, weights * (1 - u[capped].sum(dtype=float)))
        if (expected <= u).all():
            break
        capped[np.argmax(expected - u)] = True
    assert_allclose(nn.constrained_softmax(x, u), expected, rtol=1e-4, atol=3e-7)


@given(st.lists(st.integers(-2, 2), min_size=40, max_size=40))
def test_kmax_pooling_keeps_the_earlier_of_equals(entries):
    kept = sorted(sorted(range(40), key=lambda i: -entries[i])[:9])
    value, pullback = jax.vjp(lambda x: nn.kmax_pooling(x, 9), np.array(entries, np.float32))
    assert value.tolist() == [entries[i] for i in kept]
    assert np.flatnonzero(pullback(np.ones(9, np.float32))[0]).tolist() == kept


INDEXED = {
    "lookup": nn.lookup,
    "pick_batch_elems": nn.pick_batch_elems,
    "select_rows": nn.select_rows,
    "select_cols": lambda x, index: nn.select_cols(x, index).T,
    "pick": nn.pick,
    "hinge": nn.hinge,
    "hinge_dim": nn.hinge_dim,
    "pickneglogsoftmax": nn.pickneglogsoftmax,
    "log_softmax": lambda x, index: nn.log_softmax(x, index[:, None]),
    "sparsemax_loss": lambda x, index: nn.sparsemax_loss(x, index[:, None]),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_spoils_only_its_own_output_or_raises_if_it_can_be_read(name):
    x, index = np.random.default_rng(0).normal(size=(3, 3)), np.array([-1, 1, 3])

    @jax.jit
    def run(index):
        return INDEXED[name](x, index), jax.grad(lambda x: INDEXED[name](x, index)[1].max())(x)

    (value, gradient), (good_value, good_gradient) = jax.device_get(
        [run(index), run(index * 0 + 1)]
    )
    assert np.isnan(value[[0, 2]]).all()
    assert_array_equal(value[1], good_value[1])
    assert_allclose(gradient, good_gradient, equal_nan=False)
    for bad in (-1, 3, 2**32):
        with pytest.raises(IndexError, match=f"{name} needs .* < 3, but got {bad}"):
            INDEXED[name](x, np.array([0, 1, bad]))


def test_one_bad_id_spoils_a_whole_sparse_input():
    assert np.isnan(nn.sparse_input([3], jax.device_put(np.array([0, -1])), [1.0, 2.0])).all()


def test_narrow_index_types_reach_their_whole_range():
    assert nn.lookup(np.arange(300.0), jax.device_put(np.uint8(255))) == 255


def test_half_precision_gradients_are_summed_in_float32():
    x, y = np.zeros(4096, jnp.bfloat16), np.zeros((), jnp.bfloat16)
    for operator in (nn.add, nn.assign):
        assert jax.vjp(operator, x, y)[1](x + np.ones_like(x))[1] == 4096


def test_float16_squares_may_overflow_on_the_way():
    x = np.array([3e3, -4e3], np.float16)
    assert nn.l2_norm(x) == 5e3
    assert nn.std_elems(x) == 3.5e3
    assert_array_equal(nn.layer_norm(x, np.ones_like(x), np.ones_like(x)), [2, 0])


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 0), (1, 1, 1)], ids=str)
def test_empty_and_single_axes_keep_their_shapes(shape):
    def run(x):
        same = [nn.softmax(x), nn.log_softmax(x), nn.sparsemax(x), nn.constrained_softmax(x, x)]
        same += [nn.layer_norm(x, x, x), nn.circ_conv(x, x), nn.argmax(x), nn.cumsum(x)]
        same += [nn.inverse(x), nn.fold_rows(x, 1), nn.weight_norm(x, 1.0)]
        same += [nn.maxpooling2d(x, (2, 2), (1, 1), False)]
        same += [nn.conv2d(x, jnp.ones((2, 2, shape[2], shape[2])), is_valid=False)]
        index = jnp.zeros(shape[:2], int)
        reduced = [nn.logsumexp_dim(x), nn.std_dim(x, -1), nn.l2_norm(x), nn.pick(x, index)]
        reduced += [nn.hinge(x, index), nn.pickneglogsoftmax(x, index)]
        return same, reduced, nn.logdet(x), nn.select_cols(x, [])

    same, reduced, logdet, none = jax.jit(run)(np.ones(shape, np.float32))
    assert {x.shape for x in same} == {shape}
    assert {x.shape for x in reduced} == {shape[:2]}
    assert_array_equal(logdet, np.zeros(shape[0]))
    assert none.shape == (*shape[:2], 0)
