import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn

KEY = jax.random.key(0)
PROBABILITIES = np.array([0.1, 0.5, 0.0, 0.25, 0.15], np.float32)
DRAWS = 4000


def unigram(tokens, state, probabilities):
    return jnp.log(probabilities) + jnp.zeros((len(tokens), 1)), state


def draw(step=unigram, state=None, **settings):
    usual = {"key": KEY, "context": PROBABILITIES, "bos": np.zeros(DRAWS, int), "eos": None}
    found = nn.sample(step, state, **usual | {"max_length": 2} | settings)
    return jax.tree.map(np.asarray, found)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": np.inf}, [1, 1, 0, 1, 1]),
        ({"temperature": 1e-37}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.0}, [0, 1, 0, 0, 0]),
        ({"key": None}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.25, 0]),
        ({"top_p": 0.8}, [0, 0.5, 0, 0.25, 0.15]),
    ],
)
def test_tokens_are_independent_draws_from_the_shaped_distribution(settings, expected):
    tokens, lengths, scores = draw(**settings)
    expected = np.outer(expected, expected) / np.sum(expected) ** 2
    pairs = np.bincount(tokens @ [5, 1], minlength=25).reshape(5, 5) / DRAWS
    # Four standard deviations, which is nothing for an impossible pair.
    assert (abs(pairs - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()
    assert (lengths == 2).all()
    np.testing.assert_allclose(scores, np.log(PROBABILITIES[tokens]).sum(axis=1), rtol=1e-5)


def test_sampling_ends_each_sequence_at_eos_and_stops_after_the_last():
    steps = []

    def step(tokens, position, probabilities):
        jax.debug.callback(steps.append, position)
        return unigram(tokens, position + 1, probabilities)

    tokens, lengths, scores = draw(step, 0, bos=np.zeros(20, int), eos=3, max_length=500)
    jax.effects_barrier()
    assert len(steps) == lengths.max() + 1 < 500
    for text, length, score in zip(tokens, lengths, scores, strict=True):
        assert (text[:length] != 3).all() and (text[length:] == 3).all()
        assert score == pytest.approx(np.log(PROBABILITIES[text[: length + 1]]).sum(), rel=1e-5)


def test_a_step_sees_its_current_closure_and_is_compiled_once(caplog):
    def step(tokens, state, context):
        return jax.nn.relu(sign * logits), state

    def first_token():
        return draw(step, bos=[0], key=None).tokens[0, 0]

    sign, logits, retrained = 1.0, jnp.array([[1.0, 2.0, -3.0]]), jnp.array([[2.0, 1.0, -3.0]])
    assert first_token() == 1
    logits = retrained
    with jax.log_compiles():
        assert first_token() == 0
    assert "Compiling" not in caplog.text
    sign = -1.0
    assert first_token() == 2


def test_sampling_runs_under_jit_and_vmap_with_a_traced_temperature():
    def run(temperature, probabilities):
        def step(tokens, state, _):
            return unigram(tokens, state, probabilities)

        return nn.sample(
            step, None, key=KEY, bos=[0], eos=None, max_length=3, temperature=temperature
        )

    found = jax.jit(jax.vmap(run, (0, None)))(jnp.array([0.0, -1.0]), PROBABILITIES)
    np.testing.assert_allclose(found.scores, [[3 * np.log(0.5)], [np.nan]], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"eos": 5}, IndexError, r"eos in 0\.\.4"),
        ({"eos": 1.0}, TypeError, "eos"),
        ({"bos": 0.5}, TypeError, "bos"),
        ({"bos": 0}, ValueError, "batch"),
        ({"state": np.zeros((1, DRAWS))}, ValueError, "first axis"),
        ({"step": lambda tokens, state, _: tokens}, ValueError, r"\(logits, state\)"),
        ({"step": lambda tokens, state, _: (tokens, state)}, ValueError, "logits of shape"),
        ({"step": lambda tokens, _, p: unigram(tokens, tokens, p)}, ValueError, "turned None into"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        draw(**change)


@pytest.mark.parametrize("temperature", [np.inf, 3e38])
@pytest.mark.parametrize(("limit", "kept"), [({"top_k": 1}, {2}), ({"top_p": 0.5}, {2, 3})])
def test_top_k_and_top_p_still_keep_the_best_at_any_temperature(temperature, limit, kept):
    logits = np.float32([[0, 1, 3, 2]] * 40) / 100
    drawn = nn.sample(
        lambda tokens, state, _: (state, state),
        logits,
        key=jax.random.key(0),
        bos=0,
        eos=None,
        max_length=1,
        temperature=temperature,
        **limit,
    )
    assert set(drawn.tokens.ravel().tolist()) == kept
