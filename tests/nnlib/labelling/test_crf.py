"""The CRF against a list of every path, in float64."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent_oracle import assert_close, normal
from scipy.special import logsumexp, softmax

import nnlib as nn

BATCH, STEPS, TAGS = 4, 5, 3


def make(seed=0, scale=1.0, forbidden=0.0, tags=TAGS):
    rng = np.random.default_rng(seed)

    def weights(*shape):
        return np.float32(np.where(rng.random(shape) < forbidden, -np.inf, rng.normal(size=shape)))

    return nn.CRF(transitions=scale * weights(tags, tags), start=weights(tags), end=weights(tags))


def features(path, steps):
    """How often a path uses each of `transitions`, `start`, `end` and the scores."""
    hot = np.eye(TAGS)[list(path)].reshape(steps, TAGS)
    return hot[:-1].T @ hot[1:], hot[:1].sum(0), hot[-1:].sum(0), hot


def enumerated(crf, scores):
    """Every path, its score, and the features' expectations."""
    paths = list(itertools.product(range(TAGS), repeat=len(scores)))
    counts = [features(path, len(scores)) for path in paths]
    weights = crf.transitions, crf.start, crf.end, scores
    totals = np.array(
        [
            sum((np.where(n, w, 0) * n).sum() for n, w in zip(c, weights, strict=True))
            for c in counts
        ]
    )
    p = softmax(totals) if totals.max() > -np.inf else np.zeros(len(paths))
    return paths, totals, [np.tensordot(p, np.array(n), 1) for n in zip(*counts, strict=True)]


@jax.jit
def everything(crf, scores, labels, padding):
    losses, pull = jax.vjp(lambda *both: nn.CRF.loss(*both, labels, **padding), crf, scores)
    each = jax.vmap(pull)(jnp.eye(len(losses)))
    return crf.loss(scores, labels, **padding), losses, each, crf.marginals(scores, **padding)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    scales=st.sampled_from([(1, 1), (300, 1), (30, 30), (300, 100)]),
    forbidden=st.sampled_from([0, 0.2, 0.5]),
    holes=st.booleans(),
)
def test_all_equals_enumeration_whatever_the_padding_holds(seed, scales, forbidden, holes):
    rng, crf = np.random.default_rng(seed), make(seed, scales[1], forbidden)
    lengths, tolerance = rng.integers(0, STEPS + 1, BATCH), 2e-5 * max(scales)
    live = rng.random((BATCH, STEPS)) < 0.7 if holes else np.arange(STEPS) < lengths[:, None]
    padding = {"mask": live} if holes else {"lengths": lengths}
    scores = np.float32(scales[0] * rng.normal(size=(BATCH, STEPS, TAGS)))
    scores[rng.random(scores.shape) < forbidden / 4], scores[~live] = -np.inf, np.nan
    labels = np.where(live, rng.integers(TAGS, size=live.shape), -100)

    *losses, (d_crf, d_scores), marginals = jax.device_get(everything(crf, scores, labels, padding))
    best, best_scores = jax.device_get(crf.decode(scores, **padding))
    for b, kept in enumerate(live):
        paths, totals, expected = enumerated(crf, scores[b, kept])
        own, is_possible = totals[paths.index(tuple(labels[b, kept]))], totals.max() > -np.inf
        loss = logsumexp(totals) - own if is_possible else np.inf
        assert_close([each[b] for each in losses], [loss, loss], tolerance)
        gradients = map(np.subtract, expected, features(labels[b, kept], kept.sum()))
        got = d_crf.transitions[b], d_crf.start[b], d_crf.end[b], d_scores[b, b, kept]
        assert_close(got, tuple(gradients), tolerance)
        assert_close(marginals[b, kept], expected[3], tolerance)
        found = best_scores[b], totals[paths.index(tuple(best[b, kept]))]
        assert_close(found, [totals.max()] * 2, tolerance)
        assert not (
            d_scores[:, b, ~kept].any() or marginals[b, ~kept].any() or best[b, ~kept].any()
        )


def test_a_path_counts_though_it_starts_too_unlikely_for_float32():
    stay = np.where(np.eye(2), 0, -np.inf)
    crf = nn.CRF(transitions=stay, start=np.zeros(2), end=np.zeros(2))
    scores = np.float32([[200, 0], [0, 0], [0, 201]])
    assert_close(crf.marginals(scores), np.stack([softmax([200, 201])] * 3), 1e-4)
    assert_close(crf.loss(scores, [1, 1, 1]), np.log1p(np.exp(-1)), 1e-4)


def test_a_small_loss_survives_a_long_sequence_of_large_scores():
    labels = np.random.default_rng(0).integers(TAGS, size=2000)
    crf = jax.tree.map(np.zeros_like, make())
    loss = crf.loss(np.float32(500 + 8 * np.eye(TAGS)[labels]), labels)
    assert_close(loss, 2000 * np.log1p(2 * np.exp(-8)), 1e-3)


def test_it_equals_pytorch_crf():
    torch, torchcrf = map(pytest.importorskip, ("torch", "torchcrf"))
    crf, scores = make(tags=11), 100 * normal(6, 40, 11)
    rival = torchcrf.CRF(11, batch_first=True).double()
    names = "transitions", "start_transitions", "end_transitions"
    rival.load_state_dict(dict(zip(names, map(torch.tensor, jax.tree.leaves(crf)), strict=True)))
    labels, lengths = np.argmax(normal(6, 40, 11, seed=1), -1), np.array([40, 1, 17, 2, 39, 40])
    mask = torch.tensor(np.arange(40) < lengths[:, None])
    x = torch.tensor(np.float64(scores), requires_grad=True)
    (expected := -rival(x, torch.tensor(labels), mask)).backward()
    got = jax.value_and_grad(lambda *a: nn.CRF.loss(*a, labels, lengths=lengths).sum(), (0, 1))
    gradients = [getattr(rival, name).grad for name in names]
    assert_close(got(crf, scores), (expected.detach(), *gradients, x.grad), 1e-3)
    best = np.asarray(crf.decode(scores, lengths=lengths)[0])
    assert [list(row[:n]) for row, n in zip(best, lengths, strict=True)] == rival.decode(x, mask)


def test_second_derivatives_are_the_features_covariance_and_vmap_adds_a_batch():
    crf, scores = make(1, forbidden=0.2), normal(2, 3, TAGS)
    paths, totals, expected = enumerated(crf, scores[0])
    centred = np.array([np.eye(TAGS)[list(path)] - expected[3] for path in paths])
    covariance = np.einsum("p,pti,puj->tiuj", softmax(totals), centred, centred)
    labels = np.array(paths[totals.argmax()])
    hessian = jax.jit(jax.vmap(jax.hessian(lambda x: crf.loss(x, labels))))(scores)
    assert_close(hessian[0], covariance)
    assert_close(jax.jit(jax.jacrev(crf.marginals))(scores[0]), covariance)
    assert_close(jax.vmap(crf.decode)(scores[None]), crf.decode(scores[None]))


@pytest.mark.parametrize("shape", [(2, 0), (0, 3), (0,)])
def test_no_steps_and_no_sequences(shape):
    crf, scores, labels = make(), np.zeros((*shape, TAGS), np.float32), np.zeros(shape, int)
    expected = np.zeros(shape[:-1]), labels, np.zeros(shape[:-1]), scores
    assert_close((crf.loss(scores, labels), crf.decode(scores), crf.marginals(scores)), expected)


def test_half_precision_scores_are_summed_in_float32():
    scores, labels = normal(50, TAGS, dtype=jnp.bfloat16), np.arange(50) % TAGS
    assert make().loss(scores, labels) == make().loss(scores.astype(np.float32), labels)


OPTIMIZERS = {
    "adamw": nn.optim.adamw(0.1),
    "decay before clipping": optax.chain(
        optax.add_decayed_weights(1e-4), optax.clip_by_global_norm(1.0), optax.sgd(0.1)
    ),
    "a line search": optax.lbfgs(2),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_forbidden_transition_survives_the_optimizer_and_a_file(optimizer, tmp_path):
    crf = nn.CRF.init(jax.random.key(0), TAGS)
    crf = replace(crf, transitions=crf.transitions.at[0, 1].set(-jnp.inf))

    def loss(crf, scores, key):
        return crf.loss(scores, np.array([1, 0, 2]))

    run = {"key": jax.random.key(1), "steps": 3, "progress": False}
    result = nn.fit(crf, loss, lambda step: normal(3, TAGS), optimizer, **run)
    nn.save(tmp_path / "crf", result.model)
    trained = nn.load(tmp_path / "crf")
    assert (np.isfinite(trained.transitions) == np.isfinite(crf.transitions)).all()
    assert trained.transitions[0, 1] == -np.inf
    assert loss(trained, normal(3, TAGS), None) < loss(crf, normal(3, TAGS), None)


def test_bad_input_is_an_error_or_nan():
    crf, scores = make(), normal(2, 2, TAGS)
    with pytest.raises(IndexError, match="CRF.loss needs 0 ≤ label < 3, but got 3"):
        crf.loss(scores, [[0, 9], [3, 0]], lengths=[1, 2])
    with pytest.raises(ValueError, match=r"CRF.decode needs scores of shape \[..., 3\]"):
        crf.decode(scores[..., :2])
    with pytest.raises(ValueError, match=r"start of shape \[3\]"):
        replace(crf, start=np.zeros(1)).marginals(scores)
    assert np.isnan(crf.loss(scores, jnp.array([[0, 3], [0, 0]]))).tolist() == [True, False]
    lengths = jnp.array([3, 1])
    assert np.isnan(crf.decode(scores, lengths=lengths)[1]).tolist() == [True, False]
    assert np.isnan(crf.marginals(scores, lengths=lengths)).any((1, 2)).tolist() == [True, False]
