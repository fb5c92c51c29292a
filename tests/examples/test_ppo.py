"""The PPO example, in a maze short enough to learn at once."""

import importlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from recurrent_oracle import assert_close, normal, random_like


@pytest.fixture
def ppo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("ppo")
    tiny = {"SHORTEST": 1, "LONGEST": 2, "HIDDEN_SIZE": 8, "MAZES": 16, "ROLLOUT": 16, "RATE": 0.02}
    for constant, value in tiny.items():
        monkeypatch.setattr(example, constant, value)
    return example


def test_agents_learn_to_remember_the_sign(ppo, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ppo", "--seeds", "2", "--updates", "60"])
    ppo.main()
    assert float(capsys.readouterr().out.split("Mean return:")[1].split()[0]) > 0.9


def test_flaxs_memory_forgets_at_a_reset(ppo):
    pytest.importorskip("flax")
    memory = random_like(jax.eval_shape(ppo.FlaxMemory.init, jax.random.key(0)))
    x, reset, zeros = normal(1, 3, 8), np.array([[False, False, True]]), memory.initial_state(1)
    outputs, state = memory(x, random_like(zeros), reset=reset)
    assert_close((outputs[:, 2], state), memory.step(x[:, 2], zeros, reset=reset[:, 0]))
