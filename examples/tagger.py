"""A part-of-speech tagger over words and their characters (Plank, Søgaard and Goldberg, 2016).

Reads train.tsv.gz, dev.tsv.gz and test.tsv.gz: a token, a tab and its tag on each line, and an
empty line after each sentence. Writes the best model and its vocabulary to one file, for tag.py.
"""

import itertools
from pathlib import Path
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
BATCH_SIZE, EPOCHS, PATIENCE, RATE = 32, 10, 2, 5e-3


class Model(NamedTuple):
    words: nn.Embedding
    letters: nn.Embedding
    spelling: nn.LSTM
    sentence: nn.LSTM
    output: nn.Linear
    crf: nn.CRF | None


class Vocabulary(NamedTuple):
    words: dict[str, int]
    letters: dict[str, int]
    tags: dict[str, int]


def init(key, words, letters, tags, with_crf):
    keys, features = split(key, 6), WORD_SIZE + 2 * SPELLING_SIZE
    small = jax.nn.initializers.normal(0.1)
    return Model(
        nn.Embedding.init(keys[0], words, WORD_SIZE, sparse=True, init=small),
        nn.Embedding.init(keys[1], letters, LETTER_SIZE),
        nn.LSTM.init(keys[2], LETTER_SIZE, SPELLING_SIZE, bidirectional=True, forget_bias=1.0),
        nn.LSTM.init(keys[3], features, HIDDEN_SIZE, bidirectional=True),
        nn.Linear.init(keys[4], 2 * HIDDEN_SIZE, tags),
        nn.CRF.init(keys[5], tags) if with_crf else None,
    )


def scores(model, batch, key=None):
    keys, (words, lengths) = split(key, 3), batch["words"]
    if key is not None:  # Hide some words, to learn to tag unknown ones by spelling and context.
        words = jnp.where(jax.random.bernoulli(keys[0], WORD_DROPOUT, words.shape), UNKNOWN, words)

    spellings = batch["letters"].inner
    _, last = model.spelling(model.letters(spellings.values), lengths=spellings.lengths)
    x = jnp.concatenate([model.words(words), last.h.reshape(*words.shape, -1)], axis=-1)
    h, _ = model.sentence(nn.dropout(keys[1], x, DROPOUT), lengths=lengths)
    return model.output(nn.dropout(keys[2], h, DROPOUT))


def loss(model, batch, key):
    """For each sentence: a mean over words would favour those in batches of short sentences."""
    x, tags = scores(model, batch, key), batch["tags"]
    if model.crf is None:
        return nn.pickneglogsoftmax(x, tags.values).sum(where=tags.mask) / len(x)
    return model.crf.loss(x, tags.values, lengths=tags.lengths).mean()


def optimizer(steps):
    return nn.optim.adam(optax.linear_schedule(RATE, 0.0, steps))


@jax.jit
def predict(model, batch):
    x = scores(model, batch)
    if model.crf is None:
        return x.argmax(-1)
    return model.crf.decode(x, lengths=batch["words"].lengths)[0]


def percent_wrong(model, batches):
    wrong = []
    for _, batch in batches.once():
        wrong.extend(
            (np.asarray(predict(model, batch)) != batch["tags"].values)[batch["tags"].mask]
        )
    return 100 * np.mean(wrong)


def read_sentences(path):
    rows = [line.split("\t") if line.strip() else None for line in read_lines(path)]
    for number, row in enumerate(rows, 1):
        if row and len(row) != 2:
            raise SystemExit(f"{path}, line {number}: needs a token, a tab and a tag, not {row}.")
    return [list(sentence) for filled, sentence in itertools.groupby(rows, bool) if filled]


def features(tokens, ids):
    return {
        "words": encode(map(str.lower, tokens), ids.words),
        "letters": [encode(t[:PREFIX] + t[PREFIX:][-SUFFIX:], ids.letters) for t in tokens],
    }


def save(path, model, ids):
    nn.save(path, {"model": model, "vocabulary": Vocabulary(*map(list, ids))})


def load(path):
    """A file holds no code, so our own classes come back as dicts."""
    saved = nn.load(path)
    ids = {name: vocabulary(tokens, reserved=()) for name, tokens in saved["vocabulary"].items()}
    return Model(**saved["model"]), Vocabulary(**ids)


def main():
    parser = command_line(__doc__, EPOCHS)
    parser.add_argument("--output", type=Path, default="tagger.safetensors", help="%(default)s")
    parser.add_argument("--no-crf", action="store_true", help="choose each word's tag alone")
    args = parser.parse_args()
    parts = [read_sentences(args.data / f"{part}.tsv.gz") for part in ("train", "dev", "test")]
    tokens, labels = zip(*itertools.chain(*parts[0]), strict=True)
    ids = Vocabulary(
        vocabulary(map(str.lower, tokens), at_least=2),
        vocabulary("".join(tokens), at_least=2),
        vocabulary(labels),
    )

    def example(sentence):
        tokens, tags = zip(*sentence, strict=True)
        return features(tokens, ids) | {"tags": encode(tags, ids.tags)}

    def batches(sentences, shapes):
        examples = list(map(example, sentences))
        return nn.buckets(examples, BATCH_SIZE, key=jax.random.key(2), shapes=shapes)

    training, validation, test = map(batches, parts, (8, 3, 3))
    steps = args.epochs * training.steps_per_epoch
    model = train(
        args,
        init(jax.random.key(0), *map(len, ids), not args.no_crf),
        loss,
        training,
        optimizer(steps),
        steps=steps,
        validate=lambda model: {"validation % wrong": percent_wrong(model, validation)},
        patience=PATIENCE,
    )
    save(args.output, model, ids)
    print(f"Saved to {args.output}. Test accuracy: {100 - percent_wrong(model, test):.2f}%")


if __name__ == "__main__":
    main()
