import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from recurrent_oracle import assert_close

import nnlib as nn

KINDS = ["additive", "dot"]
RNG = np.random.default_rng(0)
QUERIES = RNG.normal(size=(3, 2, 4)).astype(np.float32)
MEMORY = RNG.normal(size=(3, 5, 6)).astype(np.float32)
LAYERS = {kind: nn.Attention.init(jax.random.key(0), 4, 6, kind=kind) for kind in KINDS}


def attend_by_hand(layer, query, memory, mask):
    layer = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), layer)
    weights = np.zeros(len(memory))
    for position in np.flatnonzero(mask):
        key = memory[position] @ layer.key_weight
        if layer.kind == "dot":
            score = key @ query / math.sqrt(len(query))
        else:
            score = np.tanh(query @ layer.query_weight + key + layer.bias) @ layer.score_weight
        weights[position] = math.exp(score)
    weights /= weights.sum() or 1
    return weights[mask] @ memory[mask], weights


@pytest.mark.parametrize("kind", KINDS)
@given(mask=arrays(bool, (3, 5)))
def test_attention_follows_its_formula_whatever_the_padding_holds(kind, mask):
    memory = np.where(mask[..., None], MEMORY, np.nan)
    context, weights = map(np.asarray, LAYERS[kind](QUERIES, memory, mask=mask))
    for row, time in np.ndindex(3, 2):
        expected = attend_by_hand(LAYERS[kind], QUERIES[row, time], MEMORY[row], mask[row])
        np.testing.assert_allclose(context[row, time], expected[0], atol=1e-6)
        np.testing.assert_allclose(weights[row, time], expected[1], atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_reaches_no_gradient(kind):
    lengths = np.array([5, 2, 0])
    dead = np.arange(5) >= lengths[:, None]
    gradient = jax.jit(
        jax.grad(lambda args: (args[0](args[1], args[2], lengths=lengths)[0] ** 2).sum())
    )
    clean = gradient((LAYERS[kind], QUERIES, MEMORY))
    dirty = gradient((LAYERS[kind], QUERIES, np.where(dead[..., None], np.nan, MEMORY)))
    for ours, theirs in zip(jax.tree.leaves(dirty), jax.tree.leaves(clean), strict=True):
        assert np.isfinite(ours).all() and np.any(ours)
        np.testing.assert_array_equal(ours, theirs)
    assert not np.asarray(dirty[2])[dead].any()


def test_many_queries_go_a_few_at_a_time_and_give_what_each_would_alone():
    layer = nn.Attention.init(jax.random.key(0), 4, 6, hidden_size=6000)
    queries = RNG.normal(size=(3, 5, 4)).astype(np.float32)

    def gradients(attend):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(attend(*a)).sum(), (0, 1, 2)))

    together = gradients(lambda layer, *given: layer(*given)[0])
    alone = gradients(jax.vmap(lambda layer, *given: layer(*given)[0], (None, 1, None)))
    assert "while" in together.lower(layer, queries, MEMORY).as_text()
    assert_close(together(layer, queries, MEMORY), alone(layer, queries, MEMORY), 1e-4)


def test_one_query_and_one_sequence_drop_their_axes():
    layer = LAYERS["additive"]
    expected, _ = attend_by_hand(layer, QUERIES[1, 0], MEMORY[1], np.arange(5) < 3)
    batched, _ = layer(QUERIES[:, 0], layer.prepare(MEMORY, [5, 3, 1]))
    alone, _ = layer(QUERIES[1, 0], MEMORY[1], lengths=3)
    np.testing.assert_allclose(batched[1], expected, atol=1e-6)
    np.testing.assert_allclose(alone, expected, atol=1e-6)


def test_an_impossible_length_in_a_jax_array_spoils_only_its_row():
    context, _ = LAYERS["additive"](QUERIES[:, 0], MEMORY, lengths=jnp.array([-1, 3, 6]))
    assert np.isnan(context).tolist() == [[True] * 6, [False] * 6, [True] * 6]


def test_arithmetic_follows_the_query():
    layer, low = LAYERS["additive"], jnp.bfloat16
    context, weights = layer(QUERIES.astype(low), MEMORY.astype(low))
    assert context.dtype == weights.dtype == low
    np.testing.assert_allclose(np.float32(context), layer(QUERIES, MEMORY)[0], atol=0.03)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": [1, 2, 6]}, IndexError, r"lengths in 0\.\.5"),
        ({"lengths": [1.0, 2.0, 3.0]}, TypeError, "lengths"),
        ({"lengths": [1, 2]}, ValueError, r"lengths of shape \[3\]"),
        ({"mask": np.zeros((3, 5))}, TypeError, "mask"),
        ({"mask": np.ones((3, 5), bool), "lengths": [1, 1, 1]}, ValueError, "both"),
        ({"query": QUERIES[:1]}, ValueError, r"query of shape \[3, 4\]"),
        ({"memory": MEMORY[..., :5]}, ValueError, "memory"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        LAYERS["dot"](**{"query": QUERIES, "memory": MEMORY} | change)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="'cosine'"):
        nn.Attention.init(jax.random.key(0), 4, 6, kind="cosine")
