"""Each example, from its files to its test figure, on a corpus small enough to learn at once."""

import gzip
import importlib
import math
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")

    def run(name, files, *options, **constants):
        for file, text in files.items():
            # As an editor on Windows might save it.
            with gzip.open(tmp_path / file, "wt", encoding="utf-8-sig", newline="\r\n") as out:
                out.write(text)
        example = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(example, constant, value)
        monkeypatch.setattr(example, "init", drawn_by_numpy(example.init))
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path), *options])
        example.main()
        return capsys.readouterr().out

    return run


def drawn_by_numpy(init):
    """The same model, without compiling a generator of random numbers for each weight."""
    random = np.random.default_rng(0)

    def draw(like):
        return random.uniform(-0.3, 0.3, like.shape).astype(like.dtype)

    return lambda *arguments: jax.tree.map(draw, jax.eval_shape(lambda: init(*arguments)))


def figure(output, name):
    return float(re.findall(rf"{name}:? ([\d.]+)", output)[-1])


def test_the_language_model_learns_a_cycle(run, tmp_path):
    files = {f"ptb.{part}.txt.gz": " a é c \n" * 101 for part in ("train", "valid", "test")}
    recipe = importlib.import_module("penn_treebank").SMALL
    recipe = recipe._replace(size=8, unroll=2, epochs=40, steady_epochs=36)
    output = run("penn_treebank", files, "--checkpoint", str(tmp_path / "run"), SMALL=recipe)

    # Knowing only the frequencies of the four words gives 4.
    assert figure(output, "Test perplexity") < 1.5
    assert math.isclose(
        figure(output, "Test perplexity"), figure(output, "validation perplexity"), abs_tol=0.01
    )
    assert (tmp_path / "run").exists()


def test_the_tagger_learns_what_only_spelling_reveals_and_tags_a_text(run, tmp_path, capsys):
    def corpus(*stems):
        pairs = [[f"{stem}ing\tVERB\n", f"{stem}é\tNOUN\n"] for stem in stems]
        return "".join(f"{a}{b}\n{b}{a}\n" for a, b in pairs)

    unseen = corpus("abba", "baab")
    files = {"train.tsv.gz": corpus("ab", "ba"), "dev.tsv.gz": unseen, "test.tsv.gz": unseen}
    sizes = dict.fromkeys(["WORD_SIZE", "LETTER_SIZE", "SPELLING_SIZE", "HIDDEN_SIZE"], 8)
    settings = {"BATCH_SIZE": 4, "RATE": 0.05, "WORD_DROPOUT": 0.8, "PATIENCE": 20}
    model, text = str(tmp_path / "model"), tmp_path / "text"
    output = run("tagger", files, "--epochs", "60", "--output", model, **sizes, **settings)
    assert figure(output, "Test accuracy") == 100 and "step 60 of" not in output

    # As a Mac or Windows might save it, with an accent that is a character of its own.
    text.write_text("abbae\u0301 abbaing\n\n baabing  baabé", "utf-8-sig", newline="\r\n")
    sys.argv[1:] = model, str(text)
    importlib.import_module("tag").main()
    expected = "abbaé\tNOUN\nabbaing\tVERB\n\nbaabing\tVERB\nbaabé\tNOUN\n\n"
    assert capsys.readouterr().out == expected


def test_translation_learns_two_sentences(run):
    pytest.importorskip("sacrebleu")
    sides = {"de": "ein hund läuft\nzwei katzen\n", "en": "a dog runs away\ntwo cats sit here\n"}
    parts = "train", "val", "test2016"
    files = {f"{part}.{side}.gz": text * 2 for part in parts for side, text in sides.items()}
    files |= {f"train.{side}.gz": text * 20 for side, text in sides.items()}
    sizes = dict.fromkeys(["WORD_SIZE", "ENCODER_SIZE", "DECODER_SIZE"], 16)
    output = run("translation", files, "--epochs", "10", **sizes, BATCH_SIZE=4, RATE=0.03)
    assert figure(output, "Test BLEU") == 100


def test_a_line_without_a_tag_is_named(run):
    with pytest.raises(SystemExit, match="train.tsv.gz, line 2"):
        run("tagger", {"train.tsv.gz": "a\tDET\ndog\n"})
