"""A part-of-speech tagger over words and their characters (Plank, Søgaard and Goldberg, 2016).

Reads train.tsv.gz, dev.tsv.gz and test.tsv.gz: a token, a tab and its tag on each line, and an
empty line after each sentence.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from shared import UNKNOWN, command_line, encode, read_lines, split, train, vocabulary

import nnlib as nn

WORD_SIZE, LETTER_SIZE, SPELLING_SIZE, HIDDEN_SIZE = 100, 32, 64, 128
PREFIX, SUFFIX = 4, 6  # A longer word loses its middle letters.
DROPOUT, WORD_DROPOUT = 0.25, 0.15
BATCH_SIZE, EPOCHS, RATE = 32, 8, 5e-3


class Model(NamedTuple):
    words: nn.Embedding
    letters: nn.Embedding
    spelling: nn.LSTM
    sentence: nn.LSTM
    output: nn.Linear


def init(key, words, letters, tags):
    keys, features = split(key, 5), WORD_SIZE + 2 * SPELLING_SIZE
    small = jax.nn.initializers.normal(0.1)
    return Model(
        nn.Embedding.init(keys[0], words, WORD_SIZE, sparse=True, init=small),
        nn.Embedding.init(keys[1], letters, LETTER_SIZE),
        nn.LSTM.init(keys[2], LETTER_SIZE, SPELLING_SIZE, bidirectional=True, forget_bias=1.0),
        nn.LSTM.init(keys[3], features, HIDDEN_SIZE, bidirectional=True),
        nn.Linear.init(keys[4], 2 * HIDDEN_SIZE, tags),
    )


def scores(model, batch, key=None):
    keys, (words, lengths) = split(key, 3), batch["words"]
    if key is not None:  # Hide some words, to learn to tag unknown ones by spelling and context.
        words = jnp.where(jax.random.bernoulli(keys[0], WORD_DROPOUT, words.shape), UNKNOWN, words)

    letters = model.letters(batch["letters"].values.reshape(words.size, -1))
    _, last = model.spelling(letters, lengths=batch["letter_counts"].values.ravel())
    x = jnp.concatenate([model.words(words), last.h.reshape(*words.shape, -1)], axis=-1)
    h, _ = model.sentence(nn.dropout(keys[1], x, DROPOUT), lengths=lengths)
    return model.output(nn.dropout(keys[2], h, DROPOUT))


def loss(model, batch, key):
    """For each sentence: a mean over words would favour those in batches of short sentences."""
    losses = nn.pickneglogsoftmax(scores(model, batch, key), batch["tags"].values)
    return losses.sum(where=batch["tags"].mask) / len(losses)


def optimizer(steps):
    return nn.optim.adam(optax.linear_schedule(RATE, 0.0, steps))


def accuracy(model, batches):
    right = []
    for _, batch in batches.once():
        guesses = np.argmax(np.asarray(jax.jit(scores)(model, batch)), axis=-1)
        right.extend((guesses == batch["tags"].values)[batch["tags"].mask])
    return 100 * np.mean(right)


def read_sentences(path):
    rows = [line.split("\t") if line.strip() else None for line in read_lines(path)]
    for number, row in enumerate(rows, 1):
        if row and len(row) != 2:
            raise SystemExit(f"{path}, line {number}: needs a token, a tab and a tag, not {row}.")
    return [list(sentence) for filled, sentence in itertools.groupby(rows, bool) if filled]


def example(sentence, words, letters, tags):
    spellings = np.zeros((len(sentence), PREFIX + SUFFIX), np.int32)
    counts = []
    for row, (token, _) in zip(spellings, sentence, strict=True):
        kept = token[:PREFIX] + token[PREFIX:][-SUFFIX:]
        row[: len(kept)] = encode(kept, letters)
        counts.append(len(kept))
    return {
        "words": encode((token.lower() for token, _ in sentence), words),
        "letters": spellings,
        "letter_counts": counts,
        "tags": encode((tag for _, tag in sentence), tags),
    }


def main():
    args = command_line(__doc__).parse_args()
    parts = [read_sentences(args.data / f"{part}.tsv.gz") for part in ("train", "dev", "test")]
    tokens, labels = zip(*itertools.chain(*parts[0]), strict=True)
    words = vocabulary(map(str.lower, tokens), at_least=2)
    letters, tags = vocabulary("".join(tokens), at_least=2), vocabulary(labels)

    def batches(sentences, shapes):
        examples = [example(sentence, words, letters, tags) for sentence in sentences]
        return nn.buckets(examples, BATCH_SIZE, key=jax.random.key(2), shapes=shapes)

    training, validation, test = map(batches, parts, (8, 3, 3))
    steps = (args.epochs or EPOCHS) * training.steps_per_epoch
    model = train(
        args,
        init(jax.random.key(0), len(words), len(letters), len(tags)),
        loss,
        training,
        optimizer(steps),
        steps=steps,
        validate=lambda model: {"validation accuracy": accuracy(model, validation)},
    )
    print(f"Test accuracy: {accuracy(model, test):.2f}%")


if __name__ == "__main__":
    main()
