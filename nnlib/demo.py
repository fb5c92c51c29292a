"""Train a character language model, and sample from it: `python -m nnlib.demo`."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

import nnlib as nn

CELLS: dict[str, Callable[..., Any]] = {
    "lstm": nn.LSTM.init,
    "gru": nn.GRU.init,
    "mingru": nn.MinGRU.init,
    "rglru": nn.RGLRU.init,
    # The next character depends mostly on the last few, so these start out forgetting quickly.
    "lru": partial(nn.LRU.init, min_radius=0, max_radius=0.9),
    "slstm": partial(nn.SLSTM.init, heads=4, bias_init=None),
    "mlstm": partial(nn.MLSTM.init, heads=6),
    "gateddeltanet": partial(nn.GatedDeltaNet.init, heads=6),
}
# An LSTM mixes its past with itself at each step. These need a hidden layer after them for that.
LINEAR_CELLS = {"mingru", "rglru", "lru", "mlstm", "gateddeltanet"}
EMBEDDING, HIDDEN = 32, 192
BATCH, LENGTH = 32, 48
STEPS, MOST_PASSES = 1200, 12
SHORTEST_TEXT, LONGEST_HELD_OUT = 200, 50_000


class Model(NamedTuple):
    embedding: nn.Embedding
    recurrent: Any
    hidden: nn.Linear | None
    output: nn.Linear

    def scores(self, h: Array) -> Array:
        return self.output(h if self.hidden is None else jax.nn.relu(self.hidden(h)))


def init(key: PRNGKeyArray, cell: str, characters: int) -> Model:
    keys = jax.random.split(key, 4)
    return Model(
        nn.Embedding.init(keys[0], characters, EMBEDDING),
        CELLS[cell](keys[1], EMBEDDING, HIDDEN),
        nn.Linear.init(keys[3], HIDDEN, HIDDEN) if cell in LINEAR_CELLS else None,
        nn.Linear.init(keys[2], HIDDEN, characters),
    )


def loss(model: Model, batch: nn.Window, key: Any, state: Any) -> tuple[Array, Any]:
    """Bits a character, and the state to carry into the next batch."""
    outputs, state = model.recurrent(model.embedding(batch.inputs), state, reset=batch.reset)
    return nn.pickneglogsoftmax(model.scores(outputs), batch.targets).mean() / np.log(2), state


def write(model: Model, key: PRNGKeyArray, first: int, length: int = 300) -> list[int]:
    def step(tokens: Array, state: Any, model: Model) -> tuple[Array, Any]:
        output, state = model.recurrent.step(model.embedding(tokens), state)
        return model.scores(output), state

    state, bos = model.recurrent.initial_state(1), jnp.array([first])
    drawn = nn.sample(
        step, state, key=key, context=model, bos=bos, eos=None, max_length=length, temperature=0.7
    )
    return drawn.tokens[0].tolist()


def bigram_bits(train: list[int], held_out: list[int], characters: int) -> float:
    """Bits a character when each is predicted from the one before, with 0.1 added to each count."""
    pairs, firsts = Counter(pairwise(train)), Counter(train[:-1])
    odds = [(pairs[a, b] + 0.1) / (firsts[a] + 0.1 * characters) for a, b in pairwise(held_out)]
    return -float(np.log2(odds).mean())


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values()))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text (byte {error.start}); save it as UTF-8")
    if len(text) < SHORTEST_TEXT:
        problem = f"is too short, at {len(text)} characters" if text else "is empty"
        sys.exit(f"error: {path} {problem}; the demo needs at least {SHORTEST_TEXT} characters")
    return text


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m nnlib.demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8; default: Python's help")
    parser.add_argument("--steps", type=int, metavar="N", help=f"default: up to {STEPS}")
    parser.add_argument("--cell", choices=CELLS, default="lstm")
    options = parser.parse_args(arguments)
    if options.steps is not None and options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    text = read_text(options.text)
    alphabet = sorted(set(text))
    number = {character: i for i, character in enumerate(alphabet)}
    tokens = [number[character] for character in text]
    cut = len(tokens) - min(len(tokens) // 10, LONGEST_HELD_OUT)
    train, held_out = tokens[:cut], tokens[cut:]

    batch_size = min(BATCH, max(1, len(train) // (8 * LENGTH)))
    batches = nn.streams(train, batch_size, LENGTH)
    # More passes over a short text would only memorise it.
    steps = options.steps or min(STEPS, MOST_PASSES * batches.steps_per_epoch)
    rate = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = optax.chain(nn.optim.clip_by_global_norm(1.0), nn.optim.adam(rate))
    init_key, fit_key, sample_key = jax.random.split(jax.random.key(0), 3)
    model = init(init_key, options.cell, len(alphabet))

    start, state = time.perf_counter(), model.recurrent.initial_state(batch_size)
    model = nn.fit(model, loss, batches, optimizer, key=fit_key, steps=steps, state=state).model
    speed = steps * batch_size * LENGTH / (time.perf_counter() - start)

    bits, _ = jax.jit(loss)(model, nn.streams(held_out, 1, len(held_out) - 1)(0), None, None)
    baseline = bigram_bits(train, held_out, len(alphabet))
    if hasattr(model.recurrent, "backend_for"):
        print(f"Back end: {model.recurrent.backend_for(model.embedding(batches(0).inputs))}")
    print(f"Speed: {speed:,.0f} characters a second, compilation included")
    print(f"Held-out bits a character: {bits:.2f} (bigram baseline: {baseline:.2f})")
    print("Sample:\n" + "".join(alphabet[i] for i in write(model, sample_key, train[-1])))


if __name__ == "__main__":
    main()
