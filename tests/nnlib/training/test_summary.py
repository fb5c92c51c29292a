import re

import jax
import jax.numpy as jnp
import pytest

import nnlib as nn

KEY = jax.random.key(0)


def test_the_counts_are_those_of_the_formulas():
    def init():
        return {
            "encoder": nn.LSTM.init(KEY, 30, 40, bidirectional=True, dtype=jnp.bfloat16),
            "heads": [nn.Linear.init(KEY, 80, 5)],
            "key": KEY,
        }

    table = nn.summary(jax.eval_shape(init) | {"words": ["a", "b"]})
    rows = {name: rest for name, *rest in (re.split(" {2,}", r.strip()) for r in table.split("\n"))}
    lstm, head = 2 * 4 * 40 * (30 + 40 + 1), 81 * 5
    assert rows["encoder"] == ["LSTM", f"{lstm:,}"]
    assert rows["encoder/weights/1/input"] == ["bfloat16[30, 160]", "4,800"]
    assert rows["heads/0"] == ["Linear", str(head)]
    assert rows["Total"] == [f"{(2 * lstm + 4 * head) / 1000:.1f} kB", f"{lstm + head:,}"]
    assert len(rows) == 1 + 7 + 3 + 1 and repr(table) == table


def test_what_is_no_model_is_named():
    with pytest.raises(TypeError, match="summary needs a model.*LSTM"):
        nn.summary(nn.LSTM)
