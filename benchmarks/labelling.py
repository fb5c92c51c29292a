"""Time the CRF beside a plain scan and pytorch-crf, and decoding for CTC beside Keras's."""

import os
from functools import partial
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchcrf
from peers import KEY, normal
from timing import compiled, in_turns, print_header, print_row, run_chosen

import nnlib as nn

SHAPES = (32, 40, 17), (16, 200, 48), (1, 25, 9), (64, 100, 30), (8, 60, 150)


def plain_loss(crf, scores, labels, lengths):
    """The textbook's forward algorithm."""
    live = jnp.arange(scores.shape[1]) < lengths[:, None]

    def step(alpha, now):
        new = jax.nn.logsumexp(alpha[:, :, None] + crf.transitions, 1) + now[0]
        return jnp.where(now[1][:, None], new, alpha), None

    later = scores.swapaxes(0, 1)[1:], live.T[1:]
    alpha, _ = jax.lax.scan(step, crf.start + scores[:, 0], later)
    own = jnp.take_along_axis(scores, labels[..., None], 2)[..., 0].sum(1, where=live)
    own += crf.transitions[labels[:, :-1], labels[:, 1:]].sum(1, where=live[:, 1:])
    own += crf.start[labels[:, 0]] + crf.end[labels[jnp.arange(len(labels)), lengths - 1]]
    return jax.nn.logsumexp(alpha + crf.end, 1) - own


def our_loss(crf, scores, labels, lengths):
    return crf.loss(scores, labels, lengths=lengths)


def crf():
    over = "Over a plain scan", "Over pytorch-crf"
    print_header("CRF at B, T, tags", "With backward, ms", *over, "`decode`, ms", over[1])
    ratios = []
    for batch, steps, tags in SHAPES:
        rng, layer, x = np.random.default_rng(0), nn.CRF.init(KEY, tags), normal(batch, steps, tags)
        labels = rng.integers(tags, size=(batch, steps))
        lengths = rng.integers(steps - steps // 5, steps + 1, batch)
        given = jax.device_put((layer, x, labels, lengths))
        rival, scores = torchcrf.CRF(tags, True), torch.tensor(np.array(x), requires_grad=True)
        mask = torch.tensor(np.arange(steps) < lengths[:, None])
        contenders = {
            f.__name__: compiled(
                jax.value_and_grad(lambda *a, f=f: f(*a).sum(), (0, 1)), *given
            ).run
            for f in (our_loss, plain_loss)
        }
        loss = partial(rival, scores, torch.tensor(labels), mask)
        contenders["torch"] = lambda loss=loss: loss().backward()
        contenders["decode"] = partial(layer.decode, x, lengths=given[3])
        contenders["torch decode"] = torch.no_grad()(partial(rival.decode, scores, mask))
        ours, plain, theirs, decode, their_decode = in_turns(contenders).values()
        ratios.append((plain / ours, theirs / ours, their_decode / decode))
        a, b, c = (f"{ratio:.1f}x" for ratio in ratios[-1])
        print_row(f"{batch}, {steps}, {tags}", f"{1e3 * ours:.2f}", a, b, f"{1e3 * decode:.2f}", c)
    a, b, c = (f"{geometric_mean(column):.1f}x" for column in zip(*ratios, strict=True))
    print_row("Geometric mean", "", a, b, "", c)


def ctc():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    print_header("`ctc_decode` at B, T, classes, beams", "ms", "Over Keras on JAX")
    for *shape, beams in (16, 200, 32, 1), (8, 500, 500, 1), (1, 100, 32, 8), (4, 100, 32, 8):
        x, lengths = 3 * normal(*shape), jnp.full(shape[0], shape[1])
        strategy = "greedy" if beams == 1 else "beam_search"
        rival = partial(keras.ops.ctc_decode, strategy=strategy, beam_width=beams, top_paths=beams)
        contenders = {
            "nnlib": partial(nn.ctc_decode, x, lengths=lengths, beams=beams),
            "Keras": compiled(rival, x, lengths).run,
        }
        ours, theirs = in_turns(contenders, rounds=1).values()
        print_row(
            ", ".join(map(str, (*shape, beams))), f"{1e3 * ours:.2f}", f"{theirs / ours:.1f}x"
        )


if __name__ == "__main__":
    run_chosen(__doc__, crf, ctc)
