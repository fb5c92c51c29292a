import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import nnlib as nn

BATCH, EOS, BOS = 2, 0, 1


def trigram(tokens, state, tables):
    """Right only if each beam keeps its own state and each sequence its own context."""
    logits = tables[jnp.arange(BATCH), state["before"] % 3, tokens]
    return logits, {"before": tokens, "position": state["position"] + 1}


def search(tables, eos=EOS, **settings):
    state = {"before": np.full(BATCH, BOS, np.int32), "position": 0}
    found = nn.beam_search(trigram, state, context=tables, bos=BOS, eos=eos, **settings)
    return jax.tree.map(np.asarray, found)


def random_tables(seed, vocabulary):
    shape = (BATCH, 3, vocabulary, vocabulary)
    return 2 * np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def log_probability(table, text):
    text = (BOS, BOS, *text)
    return sum(
        log_softmax(np.float64(table[a % 3, b]))[c]
        for a, b, c in zip(text, text[1:], text[2:], strict=False)
    )


def assert_found(found, row, texts, table, penalty, beams):
    scores = {text: log_probability(table, text) / len(text) ** penalty for text in texts}
    best = sorted(texts, key=scores.get, reverse=True)[:beams]
    missing = beams - len(best)
    np.testing.assert_allclose(
        found.scores[row], [*map(scores.get, best), *[-np.inf] * missing], rtol=1e-5, atol=1e-5
    )
    # Texts made of the same trigrams tie, so their order is free.
    for tokens, length, score in zip(*(part[row] for part in found), strict=True):
        text = tuple(tokens[: length + 1])
        assert (tokens[length:] == EOS).all()
        assert (length == 0) if score == -np.inf else abs(scores.pop(text) - score) < 1e-4


@given(seed=st.integers(0, 99), penalty=st.sampled_from([0.0, 0.6, 2.0, -0.5]))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty):
    tables = random_tables(seed, 3)
    texts = [(*text, EOS) for n in range(4) for text in itertools.product([1, 2], repeat=n)]
    texts += itertools.product([1, 2], repeat=4)
    found = search(tables, beams=33, max_length=4, length_penalty=penalty)
    for row in range(BATCH):
        assert_found(found, row, texts, tables[row], penalty, 33)


@pytest.mark.parametrize(("beams", "vocabulary", "eos"), [(1, 4, EOS), (3, 200, EOS), (2, 4, None)])
@given(seed=st.integers(0, 99), penalty=st.sampled_from([0.0, 1.0, -0.5]))
def test_a_narrow_beam_equals_a_search_that_never_stops_early(
    beams, vocabulary, eos, seed, penalty
):
    tables = random_tables(seed, vocabulary)
    tables[..., EOS] += np.log(vocabulary) - 1
    found = search(tables, eos, beams=beams, max_length=6, length_penalty=penalty)
    for row, table in enumerate(log_softmax(np.float64(tables), axis=-1)):
        live, ended = [(0.0, (BOS, BOS))], []
        for length in range(1, 7):
            ranked = sorted(
                (cost - score, (*text, token))
                for cost, text in live
                for token, score in enumerate(table[text[-2] % 3, text[-1]])
            )
            ended += [text[2:] for _, text in ranked[:beams] if text[-1] == eos or length == 6]
            live = [each for each in ranked if each[1][-1] != eos][:beams]
        assert_found(found, row, ended, tables[row], penalty, beams)


def test_forbidden_tokens_and_dead_ends_are_avoided_and_nan_spoils_only_its_row():
    tables = np.full((BATCH, 3, 4, 4), -np.inf, np.float32)
    tables[:, :, BOS, [2, 3]] = 0
    tables[:, :, 2, EOS] = 0
    tables[:, :, EOS] = np.nan
    tables[1, :, 3] = np.nan
    found = search(tables, beams=3, max_length=6)
    np.testing.assert_allclose(found.scores, [[np.log(0.5), -np.inf, -np.inf], [np.nan] * 3])
    assert found.tokens[0].tolist() == [[2, 0, 0, 0, 0, 0], [0] * 6, [0] * 6]


def test_the_search_stops_early_under_jit():
    steps = []

    def step(tokens, position, logits):
        jax.debug.callback(steps.append, position)
        return logits, position + 1

    @jax.jit
    def run(logits):
        return nn.beam_search(step, 0, context=logits, bos=[1], eos=0, beams=2, max_length=1000)

    found = jax.block_until_ready(run(jnp.log(jnp.array([[0.7, 0.2, 0.1]]))))
    jax.effects_barrier()
    np.testing.assert_allclose(np.exp(found.scores), [[0.7, 0.14]], rtol=1e-5)
    assert len(steps) == 2


def test_searches_keep_an_explicitly_sharded_batch_sharded():
    def decode(logits):
        def step(tokens, logits, _):
            return logits, logits

        settings = {"bos": 1, "eos": 0, "max_length": 3}
        found = nn.beam_search(step, logits, beams=2, **settings)
        drawn = nn.sample(step, logits, key=jax.random.key(0), **settings)
        return found, drawn

    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    with jax.sharding.use_abstract_mesh(mesh):
        sharding = jax.NamedSharding(mesh, jax.P("batch"))
        traced = jax.make_jaxpr(decode)(jax.ShapeDtypeStruct((4, 5), "f", sharding=sharding))
    assert [result.sharding.spec[0] for result in traced.out_avals] == ["batch"] * 6


@pytest.mark.parametrize("change", [{"beams": 0}, {"length_penalty": np.nan}, {"max_length": 2.5}])
def test_bad_settings_are_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        search(random_tables(0, 3), **{"beams": 2, "max_length": 3} | change)
