import re
from importlib.util import find_spec

import jax
import numpy as np
import pytest

import nnlib as nn
from nnlib import demo

TEXT = "Le cœur a ses raisons,\n\nque la raison ne connaît point.\n" * 20


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_demo_beats_its_baseline_and_samples_the_text(cell, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    demo.main(["--text", str(path), "--cell", cell, "--steps", "60"])
    report, sample = capsys.readouterr().out.split("Sample:\n")
    bits, baseline = map(float, re.search(r"character: (\S+) .*baseline: (.*)\)", report).groups())
    backend = "native" if find_spec("llvmlite") and jax.default_backend() == "cpu" else "xla"
    assert bits < baseline / 2 and "characters a second" in report
    assert f"Back end: {backend}" in report
    assert "raison" in sample and set(sample) <= set(TEXT)


@pytest.mark.parametrize("cell", demo.CELLS)
def test_every_cell_gives_a_loss_a_state_to_carry_and_a_step(cell):
    def run(key, batch):
        model = demo.init(key, cell, 5)
        state = model.recurrent.initial_state(2)
        output, stepped = model.recurrent.step(model.embedding(batch.inputs[:, 0]), state)
        return state, stepped, demo.loss(model, batch, None, state)[1], model.scores(output)

    *states, scores = jax.eval_shape(run, jax.random.key(0), nn.streams([0] * 9, 2, 3)(0))
    assert states[0] == states[1] == states[2] and scores.shape == (2, 5)


def test_the_bigram_baseline_is_the_smoothed_count():
    assert demo.bigram_bits([0, 1, 0, 0], [0, 1], 2) == pytest.approx(-np.log2(1.1 / 2.2))


def test_a_bom_and_crlf_give_the_clean_text(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert demo.read_text(path) == TEXT
    assert len(demo.read_text(None)) > 100_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"hello", "too short, at 5 characters"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "short", "cp1252", "utf-16"],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(content, cause, tmp_path):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=cause) as caught:
        demo.main(["--text", str(path)])
    assert str(path) in caught.value.code and "\n" not in caught.value.code
