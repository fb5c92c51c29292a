"""A word-level language model of the Penn Treebank (Zaremba, Sutskever and Vinyals, 2014).

Reads ptb.train.txt.gz, ptb.valid.txt.gz and ptb.test.txt.gz: Mikolov's text, a sentence a line.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from shared import command_line, encode, read_lines, split, train, vocabulary

import nnlib as nn

BATCH_SIZE = 20


class Recipe(NamedTuple):
    size: int
    scale: float
    unroll: int
    dropout: float
    epochs: int
    steady_epochs: int
    decay: float


SMALL = Recipe(size=200, scale=0.1, unroll=20, dropout=0.0, epochs=13, steady_epochs=4, decay=2.0)
MEDIUM = Recipe(size=650, scale=0.05, unroll=35, dropout=0.5, epochs=39, steady_epochs=6, decay=1.2)


class Model(NamedTuple):
    embedding: nn.Embedding
    lstm: nn.LSTM
    output: nn.Linear


def init(key, words, recipe):
    def uniform(key, shape, dtype):
        return jax.random.uniform(key, shape, dtype, -recipe.scale, recipe.scale)

    keys, size, start = split(key, 3), recipe.size, {"init": uniform, "bias_init": uniform}
    return Model(
        nn.Embedding.init(keys[0], words, size, sparse=True, init=uniform),
        nn.LSTM.init(keys[1], size, size, layers=2, dropout=recipe.dropout, **start),
        nn.Linear.init(keys[2], size, words, **start),
    )


def surprise(model, inputs, targets, state, key=None):
    """The mean of −log p. Dropout touches only the connections that are not recurrent."""
    keys, dropout = split(key, 3), model.lstm.dropout
    x = nn.dropout(keys[0], model.embedding(inputs), dropout)
    h, state = model.lstm(x, state, key=keys[1])
    return nn.linear_cross_entropy(model.output, nn.dropout(keys[2], h, dropout), targets), state


def loss(model, batch, key, state):
    """Summed over time and averaged over the streams, whose state starts each epoch at zero."""
    state = jax.tree.map(lambda part: jnp.where(batch.reset[:, :1, None], 0, part), state)
    mean, state = surprise(model, batch.inputs, batch.targets, state, key)
    return mean * batch.targets.shape[1], state


def optimizer(recipe, steps_per_epoch):
    def rate(step):
        epoch = step // steps_per_epoch + 1
        return recipe.decay ** -jnp.maximum(epoch - recipe.steady_epochs, 0)

    return optax.chain(nn.optim.clip_by_global_norm(5.0), nn.optim.sgd(rate))


def perplexity(model, text, piece=500):
    """Of the whole text, read as one stream."""
    total, state = 0.0, model.lstm.initial_state(1)
    for start in range(0, len(text) - 1, piece):
        words = text[None, start : start + piece + 1]
        mean, state = jax.jit(surprise)(model, words[:, :-1], words[:, 1:], state)
        total += float(mean) * (words.size - 1)
    return np.exp(total / (len(text) - 1))


def main():
    parser = command_line(__doc__)
    parser.add_argument("--medium", action="store_true", help="the paper's medium model")
    args = parser.parse_args()
    recipe = MEDIUM if args.medium else SMALL

    def read(part):
        lines = read_lines(args.data / f"ptb.{part}.txt.gz")
        return [word for line in lines for word in [*line.split(), "<eos>"]]

    texts = [read(part) for part in ("train", "valid", "test")]
    words = vocabulary(texts[0])
    training, validation, test = (np.array(encode(text, words), np.int32) for text in texts)

    batches = nn.streams(training, BATCH_SIZE, recipe.unroll)
    model = init(jax.random.key(0), len(words), recipe)
    model = train(
        args,
        model,
        loss,
        batches,
        optimizer(recipe, batches.steps_per_epoch),
        steps=(recipe.epochs if args.epochs is None else args.epochs) * batches.steps_per_epoch,
        state=model.lstm.initial_state(BATCH_SIZE),
        validate=lambda model: {"validation perplexity": perplexity(model, validation)},
    )
    print(f"Test perplexity: {perplexity(model, test):.2f}")


if __name__ == "__main__":
    main()
