"""`linear_cross_entropy` against the softmax's own formulas, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_jobs import cpu_kernels
from recurrent_oracle import assert_close, normal
from scipy.special import log_softmax

import nnlib as nn

HEAD = nn.Linear(weight=normal(5, 11), bias=normal(11, seed=1))
with_gradients = jax.jit(
    jax.value_and_grad(nn.linear_cross_entropy, (0, 1)), static_argnames="label_smoothing"
)


def by_hand(h, labels, mask, smoothing=0):
    rows, hot = np.float64(h[mask]), (1 - smoothing) * np.eye(11)[labels[mask]] + smoothing / 11
    logs = log_softmax(rows @ HEAD.weight + HEAD.bias, 1)
    d, d_h = (np.exp(logs) - hot) / len(rows), np.zeros(h.shape)
    d_h[mask] = d @ HEAD.weight.T
    return -(logs * hot).sum() / len(rows), rows.T @ d, d.sum(0), d_h


@pytest.mark.parametrize(("steps", "smoothing"), [(4, 0), (173, 0.2)])
@given(seed=st.integers(0, 99), scale=st.sampled_from([1, 100]))
def test_the_loss_and_its_gradients_ignore_what_dead_positions_hold(steps, smoothing, seed, scale):
    h, mask = scale * normal(3, steps, 5, seed=seed), normal(3, steps, seed=seed + 1) < 1
    labels = np.random.default_rng(seed).integers(11, size=mask.shape)
    dirty = np.where(mask[..., None], h, np.nan), np.where(mask, labels, -100)
    expected = by_hand(h, labels, mask, smoothing)
    options = {"mask": mask, "label_smoothing": smoothing}
    assert_close(with_gradients(HEAD, *dirty, **options), expected, 2e-5 * scale)
    assert_close(nn.linear_cross_entropy(HEAD, *dirty, **options), expected[0], 2e-5)


def test_an_exported_program_has_no_kernel_and_a_bias_may_ban_a_word():
    head = nn.Linear(weight=HEAD.weight, bias=np.where(np.arange(11) == 10, -np.inf, HEAD.bias))
    h, labels = normal(600, 5), np.arange(600) % 10

    def run(h):
        return jax.tree.leaves(with_gradients(head, h, labels))

    exported = jax.export.export(jax.jit(run))(h)
    assert "nnlib_" not in exported.mlir_module()
    assert_close(exported.call(h), run(h))


@pytest.mark.cpu_kernel
def test_the_kernel_runs_without_a_gradient_too():
    lowered = jax.jit(nn.linear_cross_entropy).lower(HEAD, normal(6, 5), np.arange(6))
    assert cpu_kernels(lowered) == {"crossentropy"}


def test_forward_mode_second_derivatives_and_vmap_are_those_of_the_two_functions():
    h, labels = normal(2, 4, 5), np.arange(8).reshape(2, 4)

    def derivatives(loss):
        def run(h):
            mapped = jax.vmap(jax.grad(loss), (None, 0, 0))(HEAD, h, labels)
            hessian = jax.hessian(loss, 1)(HEAD, h, labels)
            return mapped, hessian, jax.jacfwd(loss)(HEAD, h, labels)

        return jax.jit(run)(h)

    plain = derivatives(lambda head, h, labels: nn.pickneglogsoftmax(head(h), labels).mean())
    assert_close(derivatives(nn.linear_cross_entropy), plain)


def test_half_precision_no_bias_and_no_live_position():
    h, labels = normal(6, 5, dtype=jnp.bfloat16), np.arange(6)
    loss, (_, d_h) = with_gradients(HEAD, h, labels)
    assert loss.dtype == jnp.float32 and d_h.dtype == jnp.bfloat16
    assert_close(loss, by_hand(h, labels, labels >= 0)[0])
    bare = nn.Linear(weight=HEAD.weight, bias=None)
    for found in (
        with_gradients(bare, h, labels, mask=0 * labels),
        with_gradients(bare, h[:0], labels[:0]),
    ):
        assert not any(leaf.any() for leaf in jax.tree.leaves(found))


def test_scratch_does_not_grow_with_rows_times_words():
    def scratch(rows):
        head = jax.eval_shape(lambda: nn.Linear.init(jax.random.key(0), 8, 4000))
        given = jax.ShapeDtypeStruct((rows, 8), "f"), jax.ShapeDtypeStruct((rows,), "i")
        return with_gradients.lower(head, *given).compile().memory_analysis().temp_size_in_bytes

    assert scratch(40_960) < 1.5 * scratch(4096)


def test_a_bad_label_is_an_error_or_nan():
    h = normal(2, 5)
    with pytest.raises(IndexError, match="linear_cross_entropy needs 0 ≤ label < 11, but got 11"):
        nn.linear_cross_entropy(HEAD, h, [0, 11])
    with pytest.raises(ValueError, match=r"labels of shape \[2\]"):
        nn.linear_cross_entropy(HEAD, h, [[0], [1]])
    with pytest.raises(TypeError, match="labels to be integers"):
        nn.linear_cross_entropy(HEAD, h, [0.0, 1.0])
    with pytest.raises(ValueError, match="0 ≤ label_smoothing ≤ 1, but got 10"):
        nn.linear_cross_entropy(HEAD, h, [0, 1], label_smoothing=10)
    with pytest.raises(ValueError, match=r"a bias of shape \[11\]"):
        nn.linear_cross_entropy(nn.Linear(weight=HEAD.weight, bias=normal(1)), h, [0, 1])
    assert np.isnan(nn.linear_cross_entropy(HEAD, h, jnp.array([0, -1])))
