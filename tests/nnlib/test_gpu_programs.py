"""Whole programs compile for an H100, with no more launches or scratch than they need."""

import jax
import jax.numpy as jnp
import optax
import pytest
from gpu_compiler import compile_for, loop_launches
from training_step import training_step

import nnlib as nn

pytestmark = pytest.mark.gpu_compile
KEY, WORDS, WIDTH = jax.random.key(0), 100_000, 64
IDS = jax.ShapeDtypeStruct((16, 32), jnp.int32)


def stays_on_the_device(program):
    return "callback" not in program.executable.as_text()


def test_a_training_step_on_the_ampere_kernel_has_no_loop_of_launches():
    def init():
        embed, lstm = nn.Embedding.init(KEY, 1000, WIDTH), nn.LSTM.init(KEY, WIDTH, WIDTH, layers=2)
        return embed, lstm, nn.Linear.init(KEY, WIDTH, 17)

    def loss(model, ids, labels):
        embed, lstm, output = model
        hidden, _ = lstm(embed(ids), mask=ids > 0, backend="ampere")
        return optax.softmax_cross_entropy_with_integer_labels(output(hidden), labels).mean()

    optimizer = optax.chain(nn.optim.clip_by_global_norm(1.0), nn.optim.adam(0.01))
    model = jax.eval_shape(init)
    state = jax.eval_shape(optimizer.init, model)
    program = compile_for("H100", training_step(optimizer, loss), model, state, IDS, IDS)
    assert program.executable.as_text().count('custom_call_target="mosaic_gpu') == 4
    assert loop_launches(program.executable) == 0 and stays_on_the_device(program)


def test_sparse_adam_needs_no_scratch_the_size_of_its_table():
    optimizer = nn.optim.adam(0.01)
    table = jax.eval_shape(lambda: nn.Embedding.init(KEY, WORDS, WIDTH, sparse=True))
    step = training_step(optimizer, lambda table, ids: jnp.sin(table(ids)).sum())
    program = compile_for("H100", step, table, jax.eval_shape(optimizer.init, table), IDS)
    assert program.executable.memory_analysis().temp_size_in_bytes < WORDS * WIDTH * 4 / 10
    assert stays_on_the_device(program)


def test_beam_search_is_one_loop_on_the_device():
    def init():
        embed, gru = nn.Embedding.init(KEY, 1000, WIDTH), nn.GRU.init(KEY, WIDTH, WIDTH)
        return embed, gru, nn.Linear.init(KEY, WIDTH, 1000)

    def step(tokens, state, model):
        embed, gru, output = model
        hidden, state = gru.step(embed(tokens), state)
        return output(hidden), state

    def search(model):
        start = model[1].initial_state(8)
        return nn.beam_search(step, start, context=model, bos=1, eos=2, beams=4, max_length=20)

    program = compile_for("H100", search, jax.eval_shape(init))
    assert " while(" in program.executable.as_text() and stays_on_the_device(program)
