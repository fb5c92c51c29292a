"""The linear recurrent layers, and xLSTM's two."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import linear_oracle as oracle
import numpy as np
import pytest
from linear_oracle import assert_close, assert_matches, flags, loop, poisoned
from recurrent_oracle import drawn, normal, random_like

import nnlib as nn
from nnlib.layers import matrix_memories

KEY = jax.random.key(0)
INITS = {
    "mingru": nn.MinGRU.init,
    "rglru": nn.RGLRU.init,
    "slstm": partial(nn.SLSTM.init, heads=2),
    "lru": nn.LRU.init,
    "mlstm": partial(nn.MLSTM.init, heads=2),
    "gated_delta_net": partial(nn.GatedDeltaNet.init, heads=2, negative_eigenvalues=True),
}
each_layer = pytest.mark.parametrize("kind", INITS)
# The others are cells, whose calls the LSTM's tests cover.
each_other_layer = pytest.mark.parametrize("kind", ["lru", "mlstm", "gated_delta_net"])


def make(kind):
    return drawn(INITS[kind], 3, 8)


def as_in_the_paper(state):
    if isinstance(state, nn.SLSTMState):
        return state.h, np.e**state.m * state.c, np.e**state.m * state.n
    if not isinstance(state, nn.MLSTMState):
        return state
    scale = np.e ** state.m[..., None]
    return scale[..., None] * state.c, scale * state.n


def check_layer(kind, layer, x, tolerance=1e-4, whole_state=True, **options):
    """The tolerance allows for normalising outputs that are small."""

    def run(layer, x, state):
        outputs, state = layer(x, state, **options)
        return (outputs, as_in_the_paper(state)) if whole_state else outputs

    def expected(layer, x, state):
        results = loop(
            partial(getattr(oracle, kind), layer), [x], as_in_the_paper(state), **options
        )
        return results if whole_state else results[0]

    state = random_like(jax.eval_shape(lambda: layer.initial_state(len(x))), 4)
    if kind == "slstm":
        state = state._replace(n=1 + abs(state.n))
    assert_matches(run, expected, (layer, x, state), tolerance)


@each_layer
def test_a_layer_follows_its_equations_through_padding_and_resets(kind):
    options = flags(0, 2, 40)
    check_layer(kind, make(kind), poisoned(normal(2, 40, 3), options["mask"]), **options)


@pytest.mark.parametrize("platform", ["cpu", "accelerator"])
def test_an_mlstm_is_exact_with_input_gates_of_100_and_minus_100(platform, monkeypatch):
    monkeypatch.setattr(matrix_memories, "for_platform", lambda f, *a: f(platform, *a))
    layer = make("mlstm")
    gate = replace(layer.input_gate, bias=np.array([100, -100], "f"))
    x = normal(2, 9 + len(platform), 3)  # A shape that no other test has traced.
    options = flags(1, *x.shape[:2])
    check_layer("mlstm", replace(layer, input_gate=gate), x, whole_state=False, **options)


def test_an_slstm_is_exact_with_input_gates_of_100_and_minus_100():
    layer, x, options = make("slstm"), normal(2, 40, 3), flags(0, 2, 40)
    layer.weights[0].bias[:8] = [100, -100] * 4
    check_layer("slstm", layer, x, whole_state=False, **options)
    state = layer(x)[1]
    assert_close(layer(x, list(state)), layer(x, state), 0)


def test_an_rglru_with_its_gate_shut_keeps_its_state_and_a_finite_gradient():
    layer, x, state = make("rglru"), normal(2, 40, 3), normal(2, 1, 8)
    layer.weights[0].bias[:8] = -200
    assert_close(layer(x, state)[1], state, 1e-4)
    gradient = jax.grad(lambda layer: layer(x, state)[0].sum())(layer)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@each_other_layer
def test_steps_equal_the_whole_sequence(kind):
    layer, x, options = make(kind), normal(2, 6, 3), flags(2, 2, 6)
    whole, last = layer(x, **options)
    state = None
    for t in range(6):
        output, state = layer.step(x[:, t], state, **{k: v[:, t] for k, v in options.items()})
        assert_close(output, whole[:, t])
    assert_close(state, last)


@each_other_layer
def test_any_batch_axes_run_in_half_precision_from_one_shared_state(kind):
    layer, x = make(kind), jnp.asarray(normal(2, 2, 4, 3), jnp.bfloat16)
    state = random_like(layer.initial_state(), 1)
    outputs, last = layer(x, state, lengths=[[4, 4], [0, 4]])
    assert outputs.dtype == jnp.bfloat16 and jax.tree.leaves(last)[0].dtype.itemsize >= 4
    assert_close(jax.tree.map(lambda part: part[1, 0], last), state, 0)
    assert_close(outputs[0, 1], layer(x[0, 1].astype("f"), state)[0], 5e-2)


@each_layer
def test_a_file_alone_rebuilds_a_layer_and_its_state(kind, tmp_path):
    layer = make(kind)
    saved = layer, random_like(layer.initial_state(2), 1), nn.LayerNorm.init(KEY, 3, eps=0.1)
    nn.save(tmp_path / "model", saved)
    loaded = nn.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    assert_close(loaded, saved, 0)


def test_initial_weights_follow_the_papers():
    lru = nn.LRU.init(KEY, 2, 200, min_radius=0.5, max_radius=0.9, max_phase=0.3)
    radius = np.exp(-np.exp(lru.log_rate))
    assert 0.5 <= radius.min() < 0.55 and 0.85 < radius.max() <= 0.9
    assert np.exp(lru.log_phase).max() <= 0.3
    assert_close(np.exp(lru.log_gain), np.sqrt(1 - radius**2))
    assert_close(nn.MLSTM.init(KEY, 2, 4, heads=4).forget_gate.bias, np.array([3, 4, 5, 6]))
    a = oracle.expit(-nn.RGLRU.init(KEY, 2, 200).weights[0].parameters["decay"]) ** 8
    assert 0.9 <= a.min() < 0.91 and 0.99 < a.max() <= 0.999
    biases = nn.SLSTM.init(KEY, 2, 4, heads=2).weights[0].bias
    assert_close(biases, np.array([0] * 4 + [3, 6, 3, 6] + [0] * 8))
    delta = nn.GatedDeltaNet.init(KEY, 2, 4, heads=4)
    assert repr(delta) == "GatedDeltaNet(2 → 4, heads=4, float32; 80 parameters)"
    steps = np.logaddexp(0, delta.step_size.bias)
    assert (steps > 1e-3).all() and (steps < 0.1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MLSTM.init(KEY, 3, 8, heads=3), "MLSTM.init needs heads to divide"),
        (lambda: nn.SLSTM.init(KEY, 3, 8, zoneout=0.1), "SLSTM needs no zoneout"),
        (lambda: nn.LRU.init(KEY, 3, 8, max_radius=2), "LRU.init needs 0 ≤ min_radius"),
        (lambda: make("lru")(normal(2, 4)), r"LRU needs x of shape \[..., 3\]"),
        (lambda: make("lru")(normal(3)), r"LRU needs x of shape \[..., T, D\]"),
        (lambda: make("mlstm")(normal(2, 3), normal(2)), "MLSTM needs a state like MLSTMState"),
        (lambda: make("lru").step(normal(2, 3), mask=[1]), r"LRU.step needs mask of shape \[2\]"),
    ],
)
def test_an_error_names_the_layer_and_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("kind", ["rglru", "slstm"])
def test_a_cell_exports_to_onnx(kind):
    onnxruntime, layer, x = pytest.importorskip("onnxruntime"), make(kind), normal(2, 40, 3)
    model = nn.to_onnx(lambda x: layer(x)[0], normal(3, 5, 3))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert_close(session.run(None, {session.get_inputs()[0].name: x}), layer(x)[0])
