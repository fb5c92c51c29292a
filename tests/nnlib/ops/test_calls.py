"""What every call shares: errors, dtypes, and compiling once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn

KEY = jax.random.key(0)
V, M, IMAGE = np.ones(4, np.float32), np.ones((2, 4), np.float32), np.ones((2, 4, 1), np.float32)
FILTER = np.ones((1, 1, 1, 3), np.float32)

# The operator, its arguments, and what the message must quote.
REFUSED = {
    ValueError: [
        ("add", (M, V[:3]), "x (2, 4) and y (3,)"),
        ("assign", (V[:2], V[:0]), "(0,)"),
        ("scale", (M, V), "c to be a scalar"),
        ("esum", ([],), "at least one"),
        ("average", ([M, V[:3]],), "xs[1] (3,)"),
        ("dot_product", (M, V[:1]), "n = 4"),
        ("l2_norm", (1.0,), "shape ()"),
        ("layer_norm", (M, V, V[:1]), "b of shape [..., n]"),
        ("matmul", (M, M), "k = 4"),
        ("matmul", (M, 1.0), "shape ()"),
        ("affine_transform", ([V, M],), "odd length"),
        ("affine_transform", ([V[:1], M, V],), "r = 1"),
        ("logdet", (M,), "(2, 4)"),
        ("softmax", (M, -3), "axis -3"),
        ("sum_dim", (M, (1, -1)), "distinct"),
        ("sum_batches", (1.0,), "shape ()"),
        ("max_dim", (V[:0],), "(0,)"),
        ("moment_elems", (M, 0), "got 0"),
        ("moment_elems", (M, 2.0), "got 2.0"),
        ("log_softmax", (M, []), "non-empty"),
        ("log_softmax", (M, [True, False]), "n = 4"),
        ("sparsemax_loss", (M, [[True] * 4, [False] * 4]), "non-empty"),
        ("huber_distance", (M, M, 0.0), "c > 0"),
        ("hinge", (M, 0, -1), "m ≥ 0"),
        ("hinge", (M, [0, 1, 2]), "index (3,)"),
        ("hinge_dim", (V, 0), "axis -2"),
        ("poisson_loss", (V, [1, 2, -1, 0]), "y ≥ 0"),
        ("pick", (M, [0, 1, 2]), "(3,) and (2,)"),
        ("pick_range", (V, 2, 2), "stop"),
        ("pick_range", (V, -1, 2), "start"),
        ("pick_batch_elem", (M, [0]), "scalar"),
        ("select_rows", (V, [0]), "(4,)"),
        ("reshape", (M, (3, -1)), "(3, -1)"),
        ("reshape", (M, (-1, -1)), "(-1, -1)"),
        ("reshape", (M, (8,), "A"), "'A'"),
        ("input", ([1, 2], (3,)), "(3,)"),
        ("zeroes", ((2, -1),), "(2, -1)"),
        ("sparse_input", ((4,), [1, 1], V[:2]), "distinct"),
        ("transpose", (M, (0, 0)), "permutation"),
        ("transpose", (V,), "(4,)"),
        ("concatenate", ([M, M[:, :1]], 0), "(2, 1)"),
        ("concatenate_cols", ([M, M[:1]],), "r = 2"),
        ("concatenate_to_batch", ([M, V],), "(4,)"),
        ("conv2d", (IMAGE, FILTER, V[:1]), "Cout = 3"),
        ("conv2d", (IMAGE, FILTER[None]), "(1, 1, 1, 1, 3)"),
        ("maxpooling2d", (IMAGE, (3, 1), (1, 1)), "(3, 1)"),
        ("maxpooling2d", (IMAGE, (1, 1), (0, 1)), "stride"),
        ("maxpooling2d", (IMAGE, 2, (1, 1)), "pair"),
        ("filter1d_narrow", (M, np.ones((2, 5))), "got 5"),
        ("kmax_pooling", (V, 0), "1..4"),
        ("fold_rows", (M, 3), "divide"),
        ("kmh_ngram", (M, 5), "1..4"),
        ("dropout", (KEY, M, float("nan")), "nan"),
        ("dropout", (None, M, 1.5), "1.5"),
        ("dropout", (KEY, V, M / 2), "(2, 4)"),
        ("dropout_dim", (None, M, 2, 0.5), "axis 2"),
        ("noise", (KEY, M, -1), "stddev ≥ 0"),
        ("random_normal", (KEY, (2,), 0, -1), "stddev ≥ 0"),
        ("random_bernoulli", (KEY, (2,), -0.1), "-0.1"),
        ("random_uniform", (KEY, (2,), 2.0), "2.0 and 1.0"),
        ("random_gumbel", (KEY, (2,), 0, 0), "beta > 0"),
    ],
    TypeError: [
        ("pick", (M, 1.0), "float32"),
        ("lookup", (M, True), "bool"),
        ("log_softmax", (M, [0.0]), "float32"),
        ("random_normal", (KEY, (2,), 0, 1, int), "int32"),
        ("dropout", (KEY, np.arange(3), 0.5), "int32"),
        ("kmax_pooling", (V, jax.device_put(2)), "static"),
    ],
    IndexError: [
        ("pick", (M, 2, 0), "got 2"),
        ("pick_batch_elem", (M, 10**30), str(10**30)),
        ("const_lookup", (M, [[0], [-1]]), "got -1"),
        ("sparse_input", ((2, 2), [4], V[:1]), "got 4"),
    ],
}
REFUSALS = [(kind, *row) for kind, rows in REFUSED.items() for row in rows]


@pytest.mark.parametrize("kind, name, args, quote", REFUSALS, ids=[row[1] for row in REFUSALS])
def test_bad_input_is_refused_by_name_eagerly_and_under_jit(kind, name, args, quote):
    def call():
        return getattr(nn, name)(*args)

    for run in (call, jax.jit(call)):
        with pytest.raises(kind, match=f"^{name} needs .*{re.escape(quote)}"):
            run()


def test_a_call_that_does_not_fit_the_signature_gets_pythons_error():
    for args, kwargs in [((), {}), ((V, 0, 0), {}), ((V,), {"x": V})]:
        with pytest.raises(TypeError, match=r"softmax\(\)"):
            nn.softmax(*args, **kwargs)


def test_other_settings_and_indices_do_not_recompile(caplog):
    def calls(p, index):
        nn.dropout(KEY, M, p), nn.hinge(M, index, m=p), nn.lookup(M, [index, 0])
        nn.pow(M, p), nn.sum_dim(M, [0]), nn.esum([M, p]), nn.log_softmax(M, [index])

    calls(0.25, 0)
    with jax.log_compiles():
        calls(0.5, 1)
        assert not caplog.records
        nn.negate(np.ones(37))
        assert caplog.records


def test_a_list_of_indices_may_hold_traced_ones():
    assert jax.jit(lambda i: nn.lookup(np.arange(4.0), [i, 1]))(3).tolist() == [3, 1]


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda half, single: nn.add(half, 1.5), jnp.bfloat16),
        (lambda half, single: nn.elu(half, 0.5), jnp.bfloat16),
        (lambda half, single: nn.poisson_loss(half, jnp.arange(4)), jnp.bfloat16),
        (lambda half, single: nn.dropout(KEY, half, single), jnp.bfloat16),
        (lambda half, single: nn.assign(half, single), jnp.bfloat16),
        (lambda half, single: nn.matmul(half, single), jnp.float32),
        (lambda half, single: nn.concatenate([half, single]), jnp.float32),
        (lambda half, single: nn.cmult(half, half.astype(jnp.float16)), jnp.float32),
        (lambda half, single: nn.softmax([1, 2]), jnp.float32),
        (lambda half, single: nn.add(jnp.arange(2), 1), jnp.int32),
        (lambda half, single: nn.sum_elems(single > 0), jnp.int32),
        (lambda half, single: nn.input([10**10]), jnp.float32),
        (lambda half, single: nn.input(half), jnp.bfloat16),
        (lambda half, single: nn.input(half, dtype=jnp.float16), jnp.float16),
        (lambda half, single: nn.zeroes([2]), jnp.float32),
    ],
)
def test_the_result_has_the_promoted_dtype_of_the_operands_and_not_of_the_settings(
    function, expected
):
    assert jax.eval_shape(function, V.astype(jnp.bfloat16), V).dtype == expected


def test_64_bit_mode_widens_the_default_dtype_and_nothing_else():
    with jax.enable_x64():
        for default in (nn.zeroes([1]), nn.input([1]), nn.random_uniform(KEY, [1])):
            assert default.dtype == jnp.float64
        for single in (nn.dropout(KEY, V, 0.5), nn.hinge(V, 0, 0.5), nn.scale_gradient(V, 0.5)):
            assert single.dtype == jnp.float32
