import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnlib as nn
from nnlib.pointwise import rewrites
from nnlib.pointwise.expressions import Apply, Input, trace

SHAPE = (5, 2)
UNARY = [
    jnp.negative,
    jnp.tanh,
    jnp.cos,
    lambda x: x + 1,
    lambda x: 2 * x,
    lambda x: -jnp.negative(x),
]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, lambda x, y: -(x - y), lambda x, y: x]

functions = st.recursive(
    st.sampled_from([lambda x, y: x, lambda x, y: y]),
    lambda inner: (
        st.builds(lambda op, f: lambda *xs: op(f(*xs)), st.sampled_from(UNARY), inner)
        | st.builds(
            lambda op, f, g: lambda *xs: op(f(*xs), g(*xs)), st.sampled_from(BINARY), inner, inner
        )
    ),
    max_leaves=4,
)
index_vectors = st.lists(st.integers(0, 4), min_size=3, max_size=3).map(np.array)


def make(kind, indices, rows):
    """A tensor, and the array that it should stand for, built from products with one-hot rows."""
    hot = np.eye(5, dtype=np.float32)[indices]
    match kind:
        case "scatter":
            return nn.Scatter(SHAPE, indices, rows), hot.T @ rows
        case "one-hot":
            return nn.OneHot(SHAPE, indices[0], rows[0]), hot[0][:, None] * rows[0]
        case "fill":
            return nn.Fill(rows[0, 0], SHAPE), np.ones(SHAPE, np.float32) * rows[0, 0]
    return hot.T @ rows, hot.T @ rows


@pytest.mark.parametrize(
    "kinds",
    ["scatter scatter", "one-hot one-hot", "fill fill", "scatter fill", "one-hot array"],
)
@settings(max_examples=6)
@given(functions, index_vectors, st.none() | index_vectors)
def test_no_rewrite_changes_a_value_or_a_gradient(kinds, f, indices, others):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(2, 3, 2)).astype(np.float32), rng.normal(size=SHAPE)
    both = [indices, indices if others is None else others]

    def run(rows, structured):
        tensors, arrays = zip(*map(make, kinds.split(), both, rows), strict=True)
        result = nn.dense(nn.elementwise(f, *tensors)) if structured else f(*arrays)
        return jnp.sum(result * weights), result

    gradient = jax.grad(run, has_aux=True)
    ours, plain = jax.jit(lambda rows: (gradient(rows, True), gradient(rows, False)))(rows)
    for actual, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_repeated_indices_are_summed_before_the_function():
    x = nn.Scatter((5,), jnp.array([3, 3]), [1, 2])
    square = nn.elementwise(lambda x: x * x, x)
    assert isinstance(square, nn.Scatter) and square.indices is x.indices
    np.testing.assert_array_equal(square.dense(), [0, 0, 0, 9, 0])
    np.testing.assert_array_equal(x + 1, [1, 1, 1, 4, 1])


def test_conditions_are_decided_at_trace_time():
    def check(i, j, rows, scale):
        a, b, c = (nn.Scatter(SHAPE, indices, rows) for indices in (i, i, j))
        hot, fill = nn.OneHot(SHAPE, i[0], 2.0), nn.Fill(2.0, SHAPE)
        for sparse in a * b, a * a + b, nn.elementwise(jnp.tanh, a), a * (fill + 1), a / 2:
            assert isinstance(sparse, nn.Scatter)
        for dense in a + c, a / b, a * scale, a + 1, a + hot, a == 0, hot + 1:
            assert isinstance(dense, jax.Array)
        assert isinstance(nn.elementwise(lambda x: x * scale, a), jax.Array)
        assert isinstance(-hot * hot, nn.OneHot)
        assert isinstance(hot + nn.OneHot(SHAPE, j[0], 2.0), jax.Array)
        assert isinstance(fill * scale + 1, nn.Fill)

    jax.eval_shape(check, np.arange(3), np.arange(3), np.ones((3, 2)), 2.0)


def test_an_ignored_input_is_dropped_but_keeps_its_say_in_the_shape():
    x = nn.Scatter(SHAPE, [1], [[1.0, 2.0]])
    assert isinstance(nn.elementwise(lambda x, _: -x, x, np.ones(SHAPE)), nn.Scatter)
    wider = nn.elementwise(lambda x, _: x, x, np.ones((3, 1, 1)))
    np.testing.assert_array_equal(wider, np.tile(x, (3, 1, 1)), strict=True)
    constant = nn.elementwise(lambda x, y: 7.0, x, np.ones((3, 1, 1)))
    assert isinstance(constant, nn.Fill) and (constant.value, constant.shape) == (7, (3, 5, 2))


def test_negations_are_rewritten():
    def rewritten(f, rules):
        traced = trace(lambda inputs: f(**inputs), {"x": 1.0, "y": 1.0})
        return rewrites.rewrite(traced.results, rules)[0]

    assert isinstance(rewritten(lambda x, y: -jnp.negative(x), rewrites.KEEPING_BITS), Input)
    assert rewritten(lambda x, y: -(x - y), rewrites.KEEPING_BITS).op == "neg"
    swapped = rewritten(lambda x, y: -(x - y), rewrites.KEEPING_VALUES)
    assert isinstance(swapped, Apply) and swapped.op == "sub"
    assert [operand.name for operand in swapped.operands] == ["y", "x"]


def test_any_jax_function_of_scalars_will_do():
    def f(x):
        return jax.lax.cond(x > 1, lambda: jnp.polyval(jnp.array([1.0, 2, 0]), x), lambda: -x)

    result = nn.elementwise(f, nn.Scatter((3,), [2, 0], [3.0, 0.5]))
    assert isinstance(result, nn.Scatter)
    np.testing.assert_array_equal(result, [-0.5, 0, 15])


@pytest.mark.parametrize("indices", [np.zeros(0, int), np.uint8([[255, 0], [255, 7]]), np.array(3)])
def test_indices_may_have_any_shape_and_integer_dtype(indices):
    rows = np.arange(1.0, 1 + indices.size).reshape(indices.shape)
    expected = np.bincount(indices.ravel(), rows.ravel(), 300)
    tensor = nn.Scatter((300,), indices, rows)
    np.testing.assert_array_equal(jax.jit(lambda: (tensor**2).dense())(), expected**2)


@pytest.mark.parametrize("bad, nearest", [(-1, 0), (4, 3)])
def test_a_bad_index_in_a_jax_array_shows_as_nan(bad, nearest):
    expected = np.array([0.0, 2, 0, 0])
    expected[nearest] = np.nan
    tensor = nn.Scatter((4,), jnp.array([1, bad]), [2.0, 3.0])
    np.testing.assert_array_equal(tensor, expected)
    np.testing.assert_array_equal(nn.OneHot((4,), jnp.array(bad), 1.0), 0 * expected)


def test_one_hot_takes_an_index_for_each_axis():
    np.testing.assert_array_equal(-nn.OneHot((2, 2), (1, 0), 3.0), [[0, 0], [-3, 0]])


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nn.elementwise(lambda x, y: x, 1.0), TypeError, "argument"),
        (lambda: nn.elementwise(lambda x: x, 1.0, 2.0), TypeError, "argument"),
        (lambda: nn.elementwise(lambda x: (x, x), 1.0), ValueError, "one scalar"),
        (lambda: nn.Fill(1.0, (2,)) + np.ones(3), ValueError, r"broadcast.*\(2,\).*\(3,\)"),
        (lambda: nn.Fill([1.0], (2,)), ValueError, "Fill needs a scalar"),
        (lambda: nn.Fill(1.0, (-2,)), ValueError, "Fill.*-2"),
        (lambda: nn.OneHot((2,), 2, 1.0), IndexError, "OneHot.*got 2"),
        (lambda: nn.OneHot((2,), (0, 0), 1.0), ValueError, "OneHot.*each axis"),
        (lambda: nn.OneHot((2, 3), 0, [1.0, 2.0]), ValueError, r"broadcasts to \(3,\)"),
        (lambda: nn.Scatter((2,), [-1], [1.0]), IndexError, "Scatter.*got -1"),
        (lambda: nn.Scatter((2,), [0.0], [1.0]), TypeError, "Scatter.*integer"),
        (lambda: nn.Scatter((2, 3), [0], [1.0]), ValueError, r"rows of shape \(1, 3\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
