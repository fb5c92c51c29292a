from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from recurrent_oracle import assert_close

import nnlib as nn

RNG = np.random.default_rng(0)
X, STATE, MEMORY = (RNG.normal(size=s).astype("f") for s in [(3, 4, 2), (3, 5), (3, 6, 7)])
LIVE = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
LENGTHS = np.array([6, 2, 3])
PRESENT = np.arange(6) < LENGTHS[:, None]


def decoder_of(kind="additive"):
    def normal(key, shape, dtype):
        return np.random.default_rng(shape).normal(size=shape).astype(dtype) / 2

    decoder = nn.ConditionalGRU.init(jax.random.key(0), 2, 5, 7, kind=kind, init=normal)
    return jax.tree.map(lambda leaf: leaf * RNG.uniform(0.5, 1), decoder)


def by_the_paper(decoder, x, state, memory):
    """One sequence at a time, under ordinary autodiff, with no fused operator."""
    attention = decoder.attention

    def gru(weights, x, h, final):
        (xr, xz, xn), (hr, hz, hn) = (
            (x @ weights.input).reshape(3, 5),
            (h @ weights.recurrent).reshape(3, 5),
        )
        br, bz, bn = weights.bias.reshape(3, 5)
        r, z = jax.nn.sigmoid(xr + hr + br), jax.nn.sigmoid(xz + hz + bz)
        n = jnp.tanh(xn + r * (hn + bn) if final else xn + r * hn + bn)
        return n + z * (h - n)

    def sequence(x, live, state, memory, present):
        def step(h, inputs):
            proposal, keys = gru(decoder.first, inputs[0], h, False), memory @ attention.key_weight
            if attention.kind == "dot":
                scores = keys @ proposal / np.sqrt(5)
            else:
                hidden = jnp.tanh(proposal @ attention.query_weight + keys + attention.bias)
                scores = hidden @ attention.score_weight
            weights = present * jnp.exp(scores) / (present @ jnp.exp(scores))
            new = gru(decoder.second, weights @ memory, proposal, True)
            outputs = [inputs[1] * y for y in (new, weights @ memory, weights)]
            return jnp.where(inputs[1], new, h), outputs

        return jax.lax.scan(step, state, (x, live))[::-1]

    return jax.vmap(sequence)(x, LIVE, state, memory, PRESENT)


def ours(decoder, x, state, memory):
    return decoder(x, state, decoder.prepare(memory, LENGTHS), mask=LIVE)


def loss_of(function):
    def loss(*args):
        values = ravel_pytree(function(*args))[0]
        return jnp.sin(values + jnp.arange(len(values))).sum(), values

    return loss


def test_values_and_gradients_follow_the_paper_with_nan_in_all_padding():
    decoder = decoder_of()
    x, memory = np.where(LIVE[..., None], X, np.nan), np.where(PRESENT[..., None], MEMORY, np.nan)
    actual, expected = (
        jax.jit(jax.grad(loss_of(function), range(4), has_aux=True))
        for function in (ours, by_the_paper)
    )
    assert_close(actual(decoder, x, STATE, memory), expected(decoder, X, STATE, MEMORY))


def test_second_derivatives_with_dot_attention_follow_the_paper():
    decoder = decoder_of("dot")

    def curvature(function):
        gradient = jax.grad(lambda decoder: loss_of(function)(decoder, X, STATE, MEMORY)[0])
        return jax.jit(lambda decoder: jax.jvp(gradient, (decoder,), (decoder,))[1])(decoder)

    assert_close(curvature(ours), curvature(by_the_paper), 2e-4)


def test_forward_mode_follows_the_paper():
    point = decoder_of(), X, STATE, MEMORY
    actual, expected = (jax.jit(partial(jax.jvp, f))(point, point) for f in (ours, by_the_paper))
    assert_close(actual, expected, 1e-4)


def test_steps_and_single_sequences_equal_the_call():
    decoder = decoder_of()
    source = decoder.prepare(MEMORY, LENGTHS)
    outputs, final = jax.tree.map(np.asarray, decoder(X, None, source, mask=LIVE))
    state = decoder.initial_state(3)
    for time in range(4):
        output, state = decoder.step(X[:, time], state, source, mask=LIVE[:, time])
        assert_close(output, [y[:, time] for y in outputs])
    assert_close(state, final)

    low = X[0].astype(jnp.bfloat16)
    alone, state = decoder(low, None, decoder.prepare(MEMORY[0]), lengths=4)
    assert alone.hidden.dtype == jnp.bfloat16 and state.dtype == jnp.float32
    assert_close(alone, [y[0] for y in outputs], 0.03)


def test_beam_search_scores_are_those_of_teacher_forcing():
    decoder, table = decoder_of(), RNG.normal(size=(5, 2)).astype("f")

    def step(tokens, state, source):
        outputs, state = decoder.step(jnp.asarray(table)[tokens], state, source)
        return 3 * outputs.hidden, state

    source = decoder.prepare(MEMORY, LENGTHS)
    found = nn.beam_search(step, STATE, context=source, bos=0, eos=None, beams=2, max_length=4)
    tokens = np.asarray(found.tokens)[:, 1]
    outputs, _ = decoder(table[np.pad(tokens, ((0, 0), (1, 0)))[:, :4]], STATE, source)
    scores = np.take_along_axis(jax.nn.log_softmax(3 * outputs.hidden), tokens[..., None], 2)
    assert_close(np.asarray(found.scores)[:, 1], scores.sum(axis=(1, 2)))


def test_bad_arguments_are_named():
    decoder = decoder_of()
    source = decoder.prepare(MEMORY, LENGTHS)
    with pytest.raises(TypeError, match="prepare"):
        decoder(X, STATE, MEMORY)
    with pytest.raises(ValueError, match=r"x of shape \[3, time, 2\]"):
        decoder(X[:, 0], STATE, source)
    with pytest.raises(ValueError, match=r"state of shape \[3, 5\]"):
        decoder.step(X[:, 0], STATE[:, None], source)
