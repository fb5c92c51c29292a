"""Heads, learned states, batch axes, `inspect`, and each setting's back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_python
from random_jobs import cpu_kernels
from recurrent_oracle import (
    SLSTM,
    assert_close,
    make,
    normal,
    random_state,
    run_batch,
)

import nnlib as nn

KEY = jax.random.key(0)


@pytest.mark.cpu_kernel
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lstm", {"layer_norm": True, "peephole": True, "projection": 2, "zoneout": 0.1}),
        ("gru", {"reset_after": False, "heads": 2, "gate_activation": "hard_sigmoid"}),
        ("decaying", {"learn_initial_state": True, "bias": False}),
    ],
)
def test_every_setting_runs_in_the_kernel(kind, options):
    x = normal(2, 9, 3)
    gradient = jax.jit(jax.grad(lambda f: f(x, key=KEY, reset=x[..., 0] > 0)[0].sum()))
    lowered = gradient.lower(make(kind, **options))
    assert cpu_kernels(lowered) == {"forward", "backward"}


def test_only_some_layers_of_a_stack_may_have_a_learned_state():
    below, above, x = make("gru"), make("gru", 4, learn_initial_state=True), normal(5, 3)
    assert_close(nn.GRU(weights=below.weights + above.weights)(x)[0], above(below(x)[0])[0])


def test_all_of_an_slstms_learned_state_has_a_gradient():
    layer = nn.SLSTM.init(KEY, 3, 4, learn_initial_state=True)
    (d,) = jax.grad(lambda f: f(normal(2, 5, 3))[0].sum())(layer).weights
    assert all(leaf.any() for leaf in jax.tree.leaves(d.initial))


@pytest.mark.parametrize("setting", [{"heads": 2}, {"recurrent_dropout": 0.5}])
def test_settings_of_a_recurrent_matrix_are_refused_without_one(setting):
    with pytest.raises(ValueError, match="MinGRU.init needs a recurrent matrix"):
        nn.MinGRU.init(KEY, 3, 4, **setting)


def test_a_learned_state_starts_as_the_fixed_one_and_is_finite():
    fixed, learned = (
        nn.Recurrent.init(KEY, SLSTM, 3, 4, layers=2, learn_initial_state=flag)
        for flag in (False, True)
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(learned))
    assert len(jax.tree.leaves(learned)) == len(jax.tree.leaves(fixed)) + 2 * 3
    assert_close(learned(normal(2, 5, 3)), fixed(normal(2, 5, 3)))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_learned_state_is_where_sequences_start_and_resets_return(kind):
    layer, x = make(kind, learn_initial_state=True, bidirectional=True), normal(6, 3)

    def packed(layer):
        return layer(x, reset=[0, 0, 1, 0, 0, 0])[0]

    def separate(layer):
        return jnp.concatenate([layer(part, layer.initial_state())[0] for part in (x[:2], x[2:])])

    def with_gradient(function):
        return jax.jit(jax.value_and_grad(lambda f: jnp.sin(function(f)).sum()))(layer)

    assert_close(found := with_gradient(packed), with_gradient(separate))
    assert all(leaf.all() for w in found[1].weights for leaf in jax.tree.leaves(w.initial))


def test_heads_store_a_share_and_each_gates_block_is_orthogonal():
    layer = nn.LSTM.init(KEY, 3, 8, heads=2, recurrent_init=jax.nn.initializers.orthogonal())
    assert layer.heads == 2 and "heads=2" in repr(layer)
    blocks = np.stack(np.split(np.asarray(layer.weights[0].recurrent), 8, 1))
    assert_close(blocks @ blocks.swapaxes(1, 2), np.tile(np.eye(4), (8, 1, 1)))
    assert len(np.unique(blocks[:, 0, 0])) == 8


@pytest.mark.slow
def test_orthogonal_draws_for_many_seeds_finish_on_two_threads_and_equal_single_ones():
    script = """
import jax, numpy as np, nnlib as nn
rule = jax.nn.initializers.orthogonal()
init = lambda key: nn.LSTM.init(key, 64, 64, layers=2, init=rule, recurrent_init=rule)
keys, mapped = jax.random.split(jax.random.key(0), 4), jax.jit(jax.vmap(init))
for _ in range(30):
    layers = jax.block_until_ready(mapped(keys))
print(np.allclose(layers.weights[1].recurrent[2], init(keys[2]).weights[1].recurrent, atol=1e-4))
"""
    assert run_python("-c", script, NPROC="2") == "True\n"


def test_layers_without_a_bias_have_no_such_leaf():
    linear, x = nn.Linear.init(KEY, 3, 2, bias=False), normal(5, 3)
    assert len(jax.tree.leaves((linear, nn.GRU.init(KEY, 3, 4, bias=False)))) == 3
    assert_close(linear(x), x @ np.asarray(linear.weight))


@pytest.mark.parametrize("time_major", [False, True])
def test_any_batch_axes_and_a_state_that_all_share(time_major):
    layer, x = make("lstm", time_major=time_major, layers=2), normal(2, 3, 5, 3)
    state, lengths, reset = random_state(layer), np.arange(6).reshape(2, 3), normal(2, 3, 5) > 1

    def layout(a):
        return np.moveaxis(a, 2, 0) if time_major else a

    outputs, final = layer(layout(x), state, lengths=lengths, reset=layout(reset))
    rows = jax.tree.map(lambda part: np.tile(part, (6, 1, 1)), state)
    mask = np.arange(5) < lengths.reshape(6, 1)
    expected = run_batch(layer, x.reshape(6, 5, 3), rows, mask, reset.reshape(6, 5))
    expected = jax.tree.map(lambda a: a.reshape(2, 3, *a.shape[1:]), expected)
    assert_close((outputs, final), (layout(expected[0]), expected[1]))
    assert final.c.shape == layer.initial_state((2, 3)).c.shape
    assert_close(
        layer.step(x[:, :, 0], state)[0], layer(layout(x), state)[0].take(0, 0 if time_major else 2)
    )


def test_inspect_shows_gates_that_explain_each_state():
    layer, x = make("lstm", layers=2, bidirectional=True), normal(2, 5, 3)
    found = layer.inspect(x, lengths=[5, 3])
    assert len(found) == 4
    assert_close(np.concatenate([found[2].h, found[3].h], -1), layer(x, lengths=[5, 3])[0])
    h, c, (f, i, g, o) = found[1]  # In reverse.
    assert_close(h, o * np.tanh(c))
    assert_close(c[0, :-1], f[0, :-1] * c[0, 1:] + i[0, :-1] * g[0, :-1])
    assert not any(leaf[1, 3:].any() for leaf in jax.tree.leaves(found))


def test_inspect_shows_a_grus_three_gates_and_is_differentiable():
    layer, x = make("gru"), normal(5, 3)
    ((h, _, (_, z, n)),) = layer.inspect(x)
    assert_close(h[1:], (1 - z[1:]) * n[1:] + z[1:] * h[:-1])
    through_inspect = jax.grad(lambda f: f.inspect(x)[0].memory.sum())(layer)
    assert_close(through_inspect, jax.grad(lambda f: f(x)[0].sum())(layer))
