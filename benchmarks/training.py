"""`fit` beside a hand-written loop, and each example's training step beside PyTorch's.

python benchmarks/training.py [--tiny]
"""

import argparse
import sys
import time
from pathlib import Path

import jax
import numpy as np
import torch
from timing import in_turns, print_header, print_machine, print_row
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nnlib as nn
from nnlib.training.padded import nest

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import penn_treebank
import tagger
import translation

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def hand_written(model, loss, optimizer, state=None):
    """A function that takes one more step on a batch, as a careful user would write it."""

    def step(model, moments, state, count, batch):
        def objective(model):
            key = jax.random.fold_in(KEY, count)
            return (
                (loss(model, batch, key), None) if state is None else loss(model, batch, key, state)
            )

        (value, new_state), gradient = nn.value_and_grad(objective, has_aux=True)(model)
        updates, moments = optimizer.update(gradient, moments, model)
        return value, nn.apply_updates(model, updates), moments, new_state, count + 1

    step = jax.jit(step, donate_argnums=(0, 1, 2))
    carried = jax.tree.map(jax.numpy.array, [model, optimizer.init(model), state, np.int32(0)])

    def advance(batch):
        value, *carried[:] = step(*carried, batch)
        return value

    return advance


def overhead(size, steps, rounds):
    """Seconds a step in `fit` and by hand, timed between the same two calls of `batches`."""
    recipe, warm = penn_treebank.SMALL._replace(size=size), 48
    model = penn_treebank.init(KEY, 64, recipe)
    data = nn.streams(RANDOM.integers(64, size=10**5, dtype=np.int32), 20, recipe.unroll)
    state, optimizer = model.lstm.initial_state(20), nn.optim.adam(1e-3)
    advance, stamps = hand_written(model, penn_treebank.loss, optimizer, state), []

    def batches(step):
        # After `warm` steps both loops have compiled, and run as far ahead as they ever will.
        if step in (warm, warm + steps):
            stamps.append(time.perf_counter())
        return data(step)

    total = warm + steps + 1
    for _ in range(rounds):
        settings = {"key": KEY, "steps": total, "state": state, "every": total, "progress": False}
        nn.fit(model, penn_treebank.loss, batches, optimizer, **settings)
        jax.block_until_ready([advance(batches(step)) for step in range(total)][-1])
    times = np.diff(np.reshape(stamps, (rounds, 2, 2)))[..., 0] / steps
    return np.median(times, axis=0)


def tensor(array):
    return torch.as_tensor(array, dtype=torch.long, device=DEVICE)


def padded(rows, width, words):
    """Nearly full rows, as in a bucket."""
    batch = nn.Padded(
        RANDOM.integers(2, words, (rows, width), np.int32),
        RANDOM.integers(width - width // 5, width + 1, rows, np.int32),
    )
    return batch._replace(values=batch.values * batch.mask)


def packed(layer, x, lengths):
    """PyTorch's way to a bidirectional layer that padding does not reach."""
    lengths = torch.as_tensor(lengths, dtype=torch.long)
    outputs, state = layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    return pad_packed_sequence(outputs, True, total_length=x.shape[1])[0], state


def torch_step(layers, loss, optimizers, clip=None):
    def step():
        for optimizer in optimizers:
            optimizer.zero_grad()
        value = loss()
        value.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_([p for x in layers for p in x.parameters()], clip)
        for optimizer in optimizers:
            optimizer.step()
        return value.item()

    return step


def on_device(*layers):
    return torch.nn.ModuleList(layers).to(DEVICE)


def language_model(words):
    recipe, rows = penn_treebank.SMALL, penn_treebank.BATCH_SIZE
    batch = nn.streams(RANDOM.integers(words, size=1000, dtype=np.int32), rows, recipe.unroll)(1)
    model = penn_treebank.init(KEY, words, recipe)
    optimizer = penn_treebank.optimizer(recipe, 2000)
    ours = hand_written(model, penn_treebank.loss, optimizer, model.lstm.initial_state(rows))

    # PyTorch cannot clip sparse gradients, so its embeddings are dense wherever a recipe clips.
    embedding, lstm, output = layers = on_device(
        torch.nn.Embedding(words, recipe.size),
        torch.nn.LSTM(recipe.size, recipe.size, 2, batch_first=True),
        torch.nn.Linear(recipe.size, words),
    )
    state = None

    def loss():
        nonlocal state
        h, state = lstm(embedding(tensor(batch.inputs)), state)
        state = tuple(part.detach() for part in state)
        targets = tensor(batch.targets).flatten()
        return functional.cross_entropy(output(h).flatten(0, 1), targets, reduction="sum") / rows

    sgd = torch.optim.SGD(layers.parameters(), 1.0)
    return lambda: ours(batch), torch_step(layers, loss, [sgd], clip=5.0)


def tagging(words, width):
    t, rows, longest = tagger, tagger.BATCH_SIZE, tagger.PREFIX + tagger.SUFFIX
    sentences = padded(rows, width, words)
    counts = np.minimum(1 + RANDOM.poisson(3, (rows, width)), longest) * sentences.mask
    batch = {
        "words": sentences,
        "letters": nest(
            RANDOM.integers(100, size=(rows, width, longest)), sentences.lengths, counts
        ),
        "tags": sentences._replace(values=sentences.values % 18),
    }
    ours = hand_written(t.init(KEY, words, 100, 18, False), t.loss, t.optimizer(3000))

    table, letters, spelling, sentence, output = layers = on_device(
        torch.nn.Embedding(words, t.WORD_SIZE, sparse=True),
        torch.nn.Embedding(100, t.LETTER_SIZE),
        torch.nn.LSTM(t.LETTER_SIZE, t.SPELLING_SIZE, bidirectional=True),
        torch.nn.LSTM(t.WORD_SIZE + 2 * t.SPELLING_SIZE, t.HIDDEN_SIZE, bidirectional=True),
        torch.nn.Linear(2 * t.HIDDEN_SIZE, 18),
    )

    def loss():
        live, ids = sentences.mask, tensor(sentences.values)
        _, (last, _) = packed(
            spelling, letters(tensor(batch["letters"].values[live])), counts[live]
        )
        live = tensor(live).bool()
        spelled = last.new_zeros(rows, width, 2 * t.SPELLING_SIZE)
        spelled[live] = torch.cat(tuple(last), -1)
        ids = ids * (torch.rand(ids.shape, device=DEVICE) > t.WORD_DROPOUT)
        x = functional.dropout(torch.cat([table(ids), spelled], -1), t.DROPOUT)
        h = functional.dropout(packed(sentence, x, sentences.lengths)[0], t.DROPOUT)
        tags = tensor(batch["tags"].values)[live]
        return functional.cross_entropy(output(h[live]), tags, reduction="sum") / rows

    optimizers = [
        torch.optim.SparseAdam(table.parameters(), t.RATE),
        torch.optim.Adam(layers[1:].parameters(), t.RATE, fused=True),
    ]
    return lambda: ours(batch), torch_step(layers, loss, optimizers)


def translating(sources, targets, width):
    t, rows = translation, translation.BATCH_SIZE
    word, hidden, wide = t.WORD_SIZE, t.DECODER_SIZE, 2 * t.ENCODER_SIZE
    batch = de, en = padded(rows, width, sources), padded(rows, width, targets)
    ours = hand_written(t.init(KEY, sources, targets), t.loss, t.optimizer(3000))

    layers = on_device(
        torch.nn.Embedding(sources, word),
        torch.nn.GRU(word, t.ENCODER_SIZE, bidirectional=True),
        torch.nn.Linear(wide, hidden),
        torch.nn.Linear(word, targets),
        torch.nn.GRUCell(word, hidden),
        torch.nn.GRUCell(wide, hidden),
        torch.nn.Linear(wide, hidden),
        torch.nn.Linear(hidden, hidden, bias=False),
        torch.nn.Linear(hidden, 1, bias=False),
        torch.nn.Linear(word + hidden + wide, word),
    )
    german, encoder, bridge, english, first, second, key, query, score, readout = layers

    def loss():
        def drop(x):
            return functional.dropout(x, t.DROPOUT)

        memory, _ = packed(encoder, drop(german(tensor(de.values)) * word**0.5), de.lengths)
        state = torch.tanh(bridge(memory.sum(1) / tensor(de.lengths)[:, None]))
        keys, dead, steps = key(memory), ~tensor(de.mask).bool(), []
        shifted = functional.pad(tensor(en.values[:, :-1]), (1, 0), value=t.END)
        for x in drop(functional.embedding(shifted, english.weight) * word**0.5).unbind(1):
            proposal = first(x, state)
            scores = score(torch.tanh(keys + query(proposal)[:, None]))[..., 0]
            context = (scores.masked_fill(dead, -torch.inf).softmax(-1)[:, None] @ memory)[:, 0]
            state = second(context, proposal)
            steps.append(torch.cat([x, state, context], -1))
        live = tensor(en.mask).bool()
        logits = english(drop(torch.tanh(readout(torch.stack(steps, 1)[live]))))
        return functional.cross_entropy(
            logits, tensor(en.values)[live], label_smoothing=t.SMOOTHING
        )

    adam = torch.optim.Adam(layers.parameters(), 1e-4, fused=True)
    return lambda: ours(batch), torch_step(layers, loss, [adam], clip=1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    tiny = parser.parse_args().tiny
    rounds = 1 if tiny else 3
    print_machine()

    print_header("LSTM language model", "By hand, ms a step", "fit, ms a step", "fit / by hand")
    for size, steps in [(4, 8)] if tiny else [(16, 2000), (128, 400)]:
        fit, hand = overhead(size, steps, rounds)
        print_row(
            f"2 layers of {size}", f"{1e3 * hand:.3f}", f"{1e3 * fit:.3f}", f"{fit / hand:.3f}"
        )

    print()
    print_header("Training step", "nnlib, ms", "PyTorch, ms", "PyTorch / nnlib")
    for name, build, sizes in [
        ("Penn Treebank, small", language_model, [50] if tiny else [10_000]),
        ("Tagger, without its CRF", tagging, [50, 3] if tiny else [9_000, 17]),
        ("Translation", translating, [50, 50, 3] if tiny else [7_900, 5_900, 14]),
    ]:
        steps = dict(zip(("nnlib", "torch"), build(*sizes), strict=True))
        ours, theirs = in_turns(steps, rounds, turn_seconds=0.01 if tiny else 1.0).values()
        print_row(name, f"{1e3 * ours:.1f}", f"{1e3 * theirs:.1f}", f"{theirs / ours:.2f}")


if __name__ == "__main__":
    main()
