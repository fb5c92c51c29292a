"""Tag your own English text, a sentence a line, with the file that tagger.py wrote.

Prints a token, a tab and its tag on each line, and an empty line after each sentence.
"""

import argparse
import re
import sys
import unicodedata
from pathlib import Path

import jax
import numpy as np
from tagger import BATCH_SIZE, features, load, predict

import nnlib as nn

# Tokens as the treebank has them, where "don't" is "do" and "n't".
CLITIC = r"(?:n['’]t|['’](?:s|m|d|ll|re|ve))\b"
KINDS = [
    r"(?:[a-z]\.){2,}|(?:mrs?|ms|dr|st)\.",  # U.S. and Dr.
    r"\d+(?:[.,:]\d+)+",
    CLITIC,
    rf"(?:(?!{CLITIC})(?:\w|\b['’]\b))+",
    r"\.+|-+|\S",
]
TOKEN = re.compile("|".join(KINDS), re.IGNORECASE)


def tokenise(text):
    """Each line's tokens. Invisible characters, such as soft hyphens, are dropped."""
    shown = "".join(c for c in text if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
    lines = unicodedata.normalize("NFC", shown).splitlines()
    return [tokens for line in lines if (tokens := TOKEN.findall(line))]


def tag(model, ids, sentences):
    names, found = list(ids.tags), {}
    examples = [features(tokens, ids) for tokens in sentences]
    for rows, batch in nn.buckets(examples, BATCH_SIZE, key=jax.random.key(0), shapes=3).once():
        found.update(zip(rows, np.asarray(predict(model, batch)), strict=True))
    return [[names[n] for n in found[row][: len(tokens)]] for row, tokens in enumerate(sentences)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, nargs="?", help="UTF-8; by default, standard input")
    args = parser.parse_args()
    try:
        model, ids = load(args.model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot open the model: {error}") from None
    except (KeyError, TypeError):
        raise SystemExit(f"{args.model} is not the --output of tagger.py.") from None
    try:
        text = (args.text.read_bytes() if args.text else sys.stdin.buffer.read()).decode(
            "utf-8-sig"
        )
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {args.text or 'the input'} as UTF-8 text: {error}") from None
    if "\0" in text:
        raise SystemExit("The text holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    sys.stdout.reconfigure(encoding="utf-8")
    if sentences := tokenise(text):
        for tokens, tags in zip(sentences, tag(model, ids, sentences), strict=True):
            print(*map("\t".join, zip(tokens, tags, strict=True)), "", sep="\n")


if __name__ == "__main__":
    main()
