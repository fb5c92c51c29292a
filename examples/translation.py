"""German to English on Multi30k, with Marian's attentional decoder and beam search.

Reads train, val and test2016, each as .de.gz and .en.gz: tokenised, a sentence a line.
Needs sacrebleu.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from shared import UNKNOWN, command_line, encode, read_lines, split, train, vocabulary

import nnlib as nn

RESERVED, END = ("<unk>", "</s>"), 1  # The end mark also starts the decoder.
WORD_SIZE, ENCODER_SIZE, DECODER_SIZE = 192, 128, 256
DROPOUT, SMOOTHING = 0.2, 0.1
BATCH_SIZE, EPOCHS, RATE = 64, 6, 3e-3
BEAMS, LONGEST = 5, 60


class Model(NamedTuple):
    german: nn.Embedding
    encoder: nn.GRU
    bridge: nn.Linear
    english: nn.Embedding
    decoder: nn.ConditionalGRU
    readout: nn.Linear
    output_bias: jax.Array


def init(key, german, english):
    keys, memory = split(key, 6), 2 * ENCODER_SIZE
    unit_rows = jax.nn.initializers.normal(WORD_SIZE**-0.5)
    return Model(
        nn.Embedding.init(keys[0], german, WORD_SIZE, sparse=True, init=unit_rows),
        nn.GRU.init(keys[1], WORD_SIZE, ENCODER_SIZE, bidirectional=True),
        nn.Linear.init(keys[2], memory, DECODER_SIZE),
        nn.Embedding.init(keys[3], english, WORD_SIZE, init=unit_rows),
        nn.ConditionalGRU.init(keys[4], WORD_SIZE, DECODER_SIZE, memory),
        nn.Linear.init(keys[5], WORD_SIZE + DECODER_SIZE + memory, WORD_SIZE),
        jnp.zeros(english),
    )


def embed(embedding, words, key=None):
    return nn.dropout(key, embedding(words) * WORD_SIZE**0.5, DROPOUT)


def read_source(model, german, key=None):
    """The decoder's first state, from the mean of the encoder's outputs, and its source."""
    memory, _ = model.encoder(embed(model.german, german.values, key), lengths=german.lengths)
    state = jnp.tanh(model.bridge(memory.sum(axis=1) / german.lengths[:, None]))
    return state, model.decoder.prepare(memory, german.lengths)


def read_out(model, previous, attended, key=None):
    features = jnp.concatenate([previous, attended.hidden, attended.context], axis=-1)
    return nn.dropout(key, jnp.tanh(model.readout(features)), DROPOUT)


def output_layer(model):
    """The English embeddings are also its weights."""
    return nn.Linear(weight=model.english.table.T, bias=model.output_bias)


def loss(model, batch, key):
    (german, english), keys = batch, split(key, 3)
    state, source = read_source(model, german, keys[0])
    shifted = jnp.pad(english.values[:, :-1], [(0, 0), (1, 0)], constant_values=END)
    previous = embed(model.english, shifted, keys[1])
    attended, _ = model.decoder(previous, state, source)
    h = read_out(model, previous, attended, keys[2])
    return nn.linear_cross_entropy(
        output_layer(model), h, english.values, mask=english.mask, label_smoothing=SMOOTHING
    )


def optimizer(steps):
    def rate(step):
        """Up for the first twentieth of the run, then down to zero."""
        return RATE * jnp.interp(step / steps, np.array([0, 0.05, 1]), np.array([0, 1, 0]))

    return optax.chain(nn.optim.clip_by_global_norm(1.0), nn.optim.adam(rate, b2=0.98))


@jax.jit
def translate(model, german):
    def step(words, state, source):
        previous = embed(model.english, words)
        attended, state = model.decoder.step(previous, state, source)
        return output(read_out(model, previous, attended)).at[:, UNKNOWN].set(-jnp.inf), state

    output = output_layer(model)
    state, source = read_source(model, german)
    tokens, lengths, _ = nn.beam_search(
        step,
        state,
        context=source,
        bos=END,
        eos=END,
        beams=BEAMS,
        max_length=LONGEST,
        length_penalty=1.0,
    )
    return tokens[:, 0], lengths[:, 0]


def main():
    from sacrebleu import corpus_bleu

    args = command_line(__doc__, EPOCHS).parse_args()

    def read_pairs(part):
        sides = [read_lines(args.data / f"{part}.{language}.gz") for language in ("de", "en")]
        if len(sides[0]) != len(sides[1]):
            raise SystemExit(
                f"{part} has {len(sides[0])} German lines but {len(sides[1])} English."
            )
        return [(de.split(), en.split()) for de, en in zip(*sides, strict=True)]

    training, validation, test = map(read_pairs, ("train", "val", "test2016"))
    german, english = (
        vocabulary(itertools.chain(*side), at_least=2, reserved=RESERVED)
        for side in zip(*training, strict=True)
    )
    spelled = list(english)

    def bleu(model, pairs):
        """Against the references as they are, rare words included, on their own tokens."""
        sources = [encode(de, german) + [END] for de, _ in pairs]
        outputs, references = [], []
        for rows, batch in nn.buckets(sources, BATCH_SIZE, key=jax.random.key(2), shapes=1).once():
            for row, tokens, length in zip(
                rows, *jax.device_get(translate(model, batch)), strict=True
            ):
                outputs.append(" ".join(spelled[word] for word in tokens[:length] if word != END))
                references.append(" ".join(pairs[row][1]))
        return corpus_bleu(outputs, [references], tokenize="none", force=True).score

    examples = [(encode(de, german) + [END], encode(en, english) + [END]) for de, en in training]
    batches = nn.buckets(examples, BATCH_SIZE, key=jax.random.key(2))
    steps = args.epochs * batches.steps_per_epoch
    model = train(
        args,
        init(jax.random.key(0), len(german), len(english)),
        loss,
        batches,
        optimizer(steps),
        steps=steps,
        validate=lambda model: {"validation BLEU": bleu(model, validation)},
    )
    print(f"Test BLEU: {bleu(model, test):.2f}")


if __name__ == "__main__":
    main()
