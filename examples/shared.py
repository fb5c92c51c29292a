"""What the examples have in common: their command line, text files and vocabularies."""

import argparse
import collections
import gzip
from pathlib import Path

import jax

import nnlib as nn

UNKNOWN = 0


def command_line(description, epochs=None):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that holds the files named above")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and resume from")
    parser.add_argument("--epochs", type=int, default=epochs, help="in place of the recipe's")
    parser.add_argument("--seconds", type=float, help="pause after this long")
    return parser


def train(args, model, loss, batches, optimizer, *, steps, **settings):
    """Fit, validating after each epoch. A paused run exits, so that it never sees the test set."""
    result = nn.fit(
        model,
        loss,
        batches,
        optimizer,
        key=jax.random.key(1),
        steps=steps,
        every=batches.steps_per_epoch,
        checkpoint=args.checkpoint,
        seconds=args.seconds,
        **settings,
    )
    if not result.finished:
        print(f"Paused at step {result.step:,} of {steps:,}.")
        raise SystemExit
    print(f"Training took {result.history.seconds:.0f} s, with compiling and validation.")
    return result.model if result.best is None else result.best


def read_lines(path):
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            return [line.rstrip("\n") for line in file]
    except (OSError, EOFError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as gzipped UTF-8 text: {error}") from None


def vocabulary(tokens, *, at_least=1, reserved=("<unk>",)):
    """Ids for the reserved tokens, then for those seen often enough, commonest first."""
    seen = [token for token, n in collections.Counter(tokens).most_common() if n >= at_least]
    return {token: index for index, token in enumerate(dict.fromkeys([*reserved, *seen]))}


def encode(tokens, ids):
    return [ids.get(token, UNKNOWN) for token in tokens]


def split(key, count):
    """Keys for dropout, which is off without one."""
    return [None] * count if key is None else jax.random.split(key, count)
