"""Decoding for CTC against a list of every path, and against a search over dicts."""

import itertools
from collections import defaultdict

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recurrent_oracle import assert_close, normal
from scipy.special import softmax

import nnlib as nn


def text_of(path, blank):
    return tuple(int(token) for token, _ in itertools.groupby(path) if token != blank)


def enumerated(logits, blank):
    p, texts = softmax(np.float64(logits), -1), defaultdict(float)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        texts[text_of(path, blank)] += np.prod(p[np.arange(len(p)), list(path)])
    return {text: total for text, total in texts.items() if total}


def searched(logits, blank, beams):
    """Each kept prefix has the probability of its paths that end in each class."""
    kept = {(): {blank: 1.0}}
    for frame in softmax(np.float64(logits), -1):
        new = defaultdict(lambda: defaultdict(float))
        for text, endings in kept.items():
            for (last, p), token in itertools.product(endings.items(), range(len(frame))):
                new[text if token in (blank, last) else (*text, token)][token] += p * frame[token]
        kept = dict(sorted(new.items(), key=lambda item: -sum(item[1].values()))[:beams])
    return {text: sum(endings.values()) for text, endings in kept.items()}


def assert_found(found, row, expected, blank):
    tokens, lengths, scores = (np.asarray(part[row]) for part in found)
    texts = [tuple(text[:length].tolist()) for text, length in zip(tokens, lengths, strict=True)]
    count = len(expected)
    assert set(texts[:count]) == expected.keys() and (scores[:-1] >= scores[1:]).all()
    assert_close(scores[:count], np.log([expected[text] for text in texts[:count]]), 1e-4)
    assert (scores[count:] == -np.inf).all() and not lengths[count:].any()
    assert (tokens[np.arange(tokens.shape[1]) >= lengths[:, None]] == blank).all()


@given(seed=st.integers(0, 99), blank=st.sampled_from([0, 2]), banned=st.booleans())
def test_a_wide_beam_equals_enumeration_whatever_dead_frames_hold(seed, blank, banned):
    logits, mask = 2 * normal(3, 5, 3, seed=seed), normal(3, 5, seed=seed + 1) < [[9], [0.5], [-9]]
    logits = np.where(banned & (logits < logits.max(-1, keepdims=True) - 3), -np.inf, logits)
    found = nn.ctc_decode(
        np.where(mask[..., None], logits, np.nan), mask=mask, blank=blank, beams=40
    )
    for row, live in enumerate(mask):
        assert_found(found, row, enumerated(logits[row, live], blank), blank)


@given(seed=st.integers(0, 99), sizes=st.sampled_from([(3, 4), (12, 3)]))
def test_a_narrow_beam_merges_prefixes_that_it_dropped_and_found_again(seed, sizes):
    (classes, beams), lengths = sizes, [30, 11]
    logits = 1.5 * normal(2, 30, classes, seed=seed)
    found = nn.ctc_decode(logits, lengths=lengths, blank=1, beams=beams)
    for row, length in enumerate(lengths):
        assert_found(found, row, searched(logits[row, :length], 1, beams), 1)


@given(seed=st.integers(0, 99))
def test_one_beam_is_the_best_path_and_repeats_merge_across_dead_frames(seed):
    logits, mask = normal(2, 20, 3, seed=seed), normal(2, 20, seed=seed + 1) < 0.5
    found = nn.ctc_decode(logits, mask=mask, blank=2)
    for row, live in enumerate(mask):
        p = softmax(np.float64(logits[row, live]), -1)
        assert_found(found, row, {text_of(p.argmax(1), 2): p.max(1).prod()}, 2)


def test_a_score_is_minus_the_loss_that_optax_gives_its_text():
    logits = normal(4, 3)
    tokens, lengths, scores = jax.device_get(nn.ctc_decode(logits, beams=31))
    padding = np.float32(np.arange(4) >= lengths[:5, None])
    losses = optax.ctc_loss(np.stack([logits] * 5), np.zeros((5, 4)), tokens[:5], padding)
    assert_close(scores[:5], -losses)


@pytest.mark.parametrize("beams", [1, 2])
def test_no_frames_nan_and_bad_arguments(beams):
    _, lengths, scores = nn.ctc_decode(np.zeros((1, 0, 3), np.float32), beams=beams)
    assert not lengths.any() and scores[0].tolist() == [0, -np.inf][:beams]
    logits = np.array(normal(2, 4, 3))
    logits[1, 2, 1] = np.nan
    assert np.isnan(nn.ctc_decode(logits, beams=beams).scores).all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match="ctc_decode needs blank to be an integer in 0..2"):
        nn.ctc_decode(logits, blank=3, beams=beams)
