"""`min_length` and `no_repeat_ngram`, against a list of every text that they allow."""

import itertools

import jax
import numpy as np
import pytest
from recurrent_oracle import assert_close, normal
from scipy.special import log_softmax

import nnlib as nn

EOS, LONGEST = 0, 5
TABLE = log_softmax(0.3 * normal(3, 3), 1)
CONSTRAINTS = [(2, None), (0, 1), (3, 2), (5, 3)]


def bigram(tokens, state, table):
    return table[tokens], state


def allowed(min_length, n):
    """Each such text, and the model's own log probability of it."""
    found = {}
    for length in range(min_length, LONGEST + 1):
        for text in itertools.product((1, 2), repeat=length):
            ngrams = [text[i : i + n] for i in range(length - n + 1)] if n else []
            if len(set(ngrams)) == len(ngrams):
                whole = (1, *text, EOS)[: LONGEST + 1]
                found[text] = sum(TABLE[a, b] for a, b in itertools.pairwise(whole))
    return found


def decode(search, rows, min_length, n, eos=EOS, **settings):
    settings |= {"max_length": LONGEST, "min_length": min_length, "no_repeat_ngram": n}
    found = search(bigram, None, context=TABLE, bos=np.ones(rows, int), eos=eos, **settings)
    tokens, lengths, scores = jax.device_get(found)
    rows = zip(tokens.reshape(-1, LONGEST), lengths.ravel(), scores.ravel(), strict=True)
    # Backwards, so that the places that no text fills do not hide the empty text.
    return {tuple(text[:length].tolist()): score for text, length, score in [*rows][::-1]}


@pytest.mark.parametrize(("min_length", "n"), CONSTRAINTS)
def test_both_searches_find_just_the_allowed_texts_with_their_own_scores(min_length, n):
    for found in (
        decode(nn.beam_search, 2, min_length, n, beams=64),
        decode(nn.sample, 4000, min_length, n, key=jax.random.key(0)),
    ):
        possible = {text: score for text, score in found.items() if score > -np.inf}
        assert possible.keys() == allowed(min_length, n).keys()
        assert_close(possible, allowed(min_length, n))


def test_a_sample_with_no_token_left_ends_with_an_impossible_score():
    found = decode(nn.sample, 50, 0, 1, eos=None, key=jax.random.key(0))
    assert found == dict.fromkeys(itertools.permutations(range(3)), -np.inf)


def test_impossible_settings_are_named():
    with pytest.raises(ValueError, match="sample needs min_length to be an integer in 0..5"):
        decode(nn.sample, 1, 6, None, key=None)
    with pytest.raises(ValueError, match="no_repeat_ngram to be an integer ≥ 1, but got 0"):
        decode(nn.beam_search, 1, 0, 0, beams=2)
