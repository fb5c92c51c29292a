"""Heads, learned states and vectors, batch axes, `inspect`, and each setting's back end."""

import copy
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_python
from random_jobs import cpu_kernels
from recurrent_oracle import (
    DECAYING,
    SLSTM,
    assert_close,
    make,
    normal,
    random_like,
    random_state,
    run_batch,
)

import cells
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


def test_a_cell_without_recurrence_has_no_recurrent_matrix_and_no_such_product():
    layer = nn.Recurrent.init(KEY, DECAYING, 3, 4)
    assert layer.weights[0].recurrent is None and layer.output_size == 4
    assert {name: v.shape for name, v in layer.weights[0].parameters.items()} == {
        "decay": (4,),
        "shift": (4,),
    }
    gradient = jax.jit(jax.grad(lambda f: f(normal(2, 5, 3), backend="xla")[0].sum()))
    # The inputs' product, and the gradients of its two operands.
    assert gradient.lower(layer).as_text().count("dot_general") == 3


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_hand_written_backward_pass_gives_the_parameters_gradients_in_their_order(backend):
    def update(memory, x, *, scale, add):
        return scale * memory + x + add, memory

    def backward(memory, x, *, scale, add):
        return lambda d: (scale * d[0] + d[1], d[0], memory * d[0], 10 * d[0])

    def gradient(**rule):
        parameters = dict.fromkeys(["scale", "add"], jax.nn.initializers.normal(1.0))
        layer = nn.Recurrent.init(KEY, nn.Cell(update, [None], parameters=parameters, **rule), 3, 4)
        found = jax.grad(lambda f: f(normal(2, 5, 3), backend=backend)[0].sum())(layer)
        return found.weights[0].parameters

    derived = gradient()
    assert_close(gradient(backward=backward), derived | {"add": 10 * derived["add"]})


def test_a_hand_written_backward_pass_may_give_a_plain_zero_but_not_too_few():
    def gradient(pull):
        cell = nn.Cell(lambda m, a, b: (m + a, m), [None, None], backward=lambda *_: pull)
        layer = nn.Recurrent.init(KEY, cell, 3, 4)
        return jax.grad(lambda f: f(normal(3, 3))[0].sum())(layer).weights[0].bias

    assert gradient(lambda d: (d[0] + d[1], d[0], 0.0)).tolist() == [3] * 4 + [0] * 4
    assert gradient(lambda d: (d[0] + d[1], None, d[0])).tolist() == [0] * 4 + [3] * 4
    with pytest.raises(ValueError, match="3 gradients.* but gave 2"):
        gradient(lambda d: d)


def test_an_update_may_round_its_results():
    cell = nn.Cell(lambda m, a: (m + a, (m + a).astype(jnp.bfloat16)), ["tanh"])
    layer, x = nn.Recurrent.init(KEY, cell, 3, 4), normal(2, 5, 3)
    got, expected = (
        jax.grad(lambda f, b=b: f(x, backend=b)[0].sum())(layer) for b in ("auto", "reference")
    )
    assert_close(got, expected, 0.02)


@pytest.mark.parametrize("backend", ["auto", "xla", "reference"])
def test_a_cell_that_is_infinite_only_on_padding_has_the_gradients_of_the_live_steps(backend):
    def update(memory, x, *, scale):
        return memory + jnp.sqrt(scale * scale * x * x), memory + jnp.log(x * x)

    cell = nn.Cell(update, [None], parameters={"scale": jax.nn.initializers.ones})
    layer, x = nn.Recurrent.init(KEY, cell, 3, 4, bias=False), normal(4, 3)

    @jax.jit
    def gradient(x, mask):
        return jax.grad(lambda f: f(x, mask=mask, backend=backend)[0].sum())(layer)

    assert_close(gradient(x, np.arange(4) > 1), gradient(x[2:], None))


def test_a_layer_with_parameters_can_be_pickled_and_copied():
    layer, x = make("decaying"), normal(5, 3)
    for again in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert jax.tree.structure(again) == jax.tree.structure(layer)
        assert_close(again(x), layer(x), 0)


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


def test_weights_must_hold_what_the_cell_names():
    (weights,), x = make("decaying").weights, normal(2, 5, 3)
    with pytest.raises(ValueError, match=r"parameters named \['decay', 'shift'\], but got \[\]"):
        cells.recur(DECAYING, weights._replace(parameters=None), x)
    with pytest.raises(ValueError, match=r"recurrent to be None"):
        cells.recur(DECAYING, weights._replace(recurrent=normal(4, 8)), x)
    with pytest.raises(ValueError, match=r"weights.initial of shape \[4\]"):
        cells.recur(DECAYING, weights._replace(initial=normal(5)), x)
    with pytest.raises(TypeError, match="names to initializers"):
        nn.Cell(DECAYING.update, DECAYING.gates, parameters={"decay": 1.0})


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


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_zoneout_draws_the_same_on_every_back_end_and_under_vmap(backend):
    layer, x = make("lstm", zoneout=0.4, projection=3), normal(2, 2, 6, 3)
    keys, weights = jax.random.split(KEY), random_like(normal(2, 2, 6, 3))

    def run(backend):
        def loss(layer):
            return (
                jax.vmap(lambda x, k: layer(x, key=k, backend=backend)[0])(x, keys) * weights
            ).sum()

        return jax.jit(jax.value_and_grad(loss))(layer)

    assert_close(run(backend), run("reference"))


def test_zoneouts_draws_are_independent_between_units_and_between_h_and_memory():
    ((h, c, _),) = replace(make("lstm", 3, 32), zoneout=0.3).inspect(normal(40, 21, 3), key=KEY)
    stayed = np.concatenate([np.diff(h, axis=1) == 0, np.diff(c, axis=1) == 0], -1).reshape(-1, 64)
    assert stayed.mean() == pytest.approx(0.3, abs=0.01)
    # 800 draws give correlations with a deviation of 0.035.
    assert np.abs(np.corrcoef(stayed.T) - np.eye(64)).max() < 0.16
