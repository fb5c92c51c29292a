"""Linear recurrences, losses and decoders on a sharded batch, in each of JAX's three ways."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_python
from linear_oracle import assert_close
from recurrent_oracle import normal, random_like
from sharded_gradients import sharded_gradient

import nnlib as nn


def loss(layers, x, lengths):
    *layers, crf, head = layers
    results = [layer(x, lengths=lengths, reset=x[..., 0] > 1)[0] for layer in layers]
    results += nn.linear_recurrence(0.5, x)
    results += nn.linear_attention(*[x[:, :1, None]] * 3)
    labels, mask = (x[..., 0] > 0).astype(int), x[..., 1] < 0.5
    results += crf.loss(x, labels, lengths=lengths), crf.marginals(x, mask=mask), crf.decode(x)[1]
    results += [nn.ctc_decode(x, lengths=lengths, beams=beams).scores for beams in (1, 2)]
    mean = nn.linear_cross_entropy(head, x, labels)
    return mean * len(x) + sum(jnp.sin(each).sum() for each in results)


def check_sharded_gradients(ways):
    def init(key):
        return [layer.init(key, 3, 4) for layer in (nn.LRU, nn.MLSTM)] + [
            nn.CRF.init(key, 3),
            nn.Linear.init(key, 3, 4),
        ]

    layers = random_like(jax.eval_shape(init, jax.random.key(0)), 0)
    x, lengths = normal(4, 2, 3), np.arange(4) % 2 + 1
    expected = jax.jit(jax.grad(loss, (0, 1)))(layers, x, lengths)
    for way in ways:
        gradients, moves = sharded_gradient(way, loss, layers, x, lengths)
        assert_close(gradients, expected, 1e-4)
        assert not moves, f"{way} sharding moves activations: {moves}"


@pytest.mark.parametrize("ways", ["explicit", pytest.param("auto manual", marks=pytest.mark.slow)])
def test_a_sharded_batch_gives_the_same_gradients_and_stays_where_it_is(ways):
    run_python(__file__, *ways.split(), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


if __name__ == "__main__":
    check_sharded_gradients(sys.argv[1:])
