import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recurrent_oracle import assert_close_with_dtypes, make

import nnlib as nn

onnx = pytest.importorskip("onnx")
helper = onnx.helper

LENGTHS = np.array([5, 2, 3], np.int32)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f") / 2


def model_of(kind, optional="B", stored=None, **attributes):
    """One node with 2 inputs and 4 units, and those of its `optional` weights that are named."""
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    width = 4 * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    shapes = {"W": (width, 2), "R": (width, 4), "B": (2 * width,), "P": (12,)}
    stored = {name: normal(ways, *shapes[name]) for name in "WR" + optional} | (stored or {})
    names = ["X", "W", "R", "B", "lengths", "h0"] + ["c0", "P"] * (kind == "LSTM")
    names = [name if name in stored or name not in "BP" else "" for name in names]
    results = ["Y", "h"] + ["c"] * (kind == "LSTM")
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, "rnn", hidden_size=4, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(name, 6 if name == "lengths" else 1, None)
            for name in names
            if name and name not in stored
        ],
        [helper.make_tensor_value_info(name, 1, None) for name in results],
        [onnx.numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=7)


def call(layer, x, h, c, lengths=None):
    state = nn.LSTMState(h, c) if isinstance(layer, nn.LSTM) else h
    return jax.tree.leaves(layer(x, state, lengths=lengths))


@pytest.mark.parametrize(
    ("kind", "optional", "attributes"),
    [
        ("LSTM", "BP", {"direction": "bidirectional"}),
        ("LSTM", "", {"direction": "reverse", "activations": ["Sigmoid", "Tanh", "Tanh"]}),
        ("GRU", "B", {"direction": "bidirectional"}),
        ("GRU", "B", {"linear_before_reset": 1}),
        ("RNN", "B", {"direction": "bidirectional", "activations": ["Sigmoid"] * 2}),
        ("LSTM", "BP", {"activations": ["HardSigmoid", "Relu", "Relu"]}),
        ("GRU", "", {"activations": ["Sigmoid", "Relu"], "activation_alpha": [0.0, 0.0]}),
        (
            "GRU",
            "B",
            {
                "direction": "bidirectional",
                "activations": ["HardSigmoid", "Affine"] * 2,
                "activation_alpha": [1 / 6, 1.0] * 2,
                "activation_beta": [0.5, 0.0] * 2,
            },
        ),
    ],
)
def test_both_ways_match_onnx_runtime_on_ragged_batches(kind, optional, attributes, run):
    model = model_of(kind, optional, **attributes)
    layer = nn.from_onnx(model)["rnn"]
    x, (h, c) = normal(5, 3, 2), normal(2, 3, layer.directions, 4)
    y, *final = run(model, X=x, lengths=LENGTHS, h0=h.swapaxes(0, 1), c0=c.swapaxes(0, 1))
    expected = [y.swapaxes(1, 2).reshape(5, 3, -1), *(each.swapaxes(0, 1) for each in final)]
    assert_close_with_dtypes(call(layer, x, h, c, LENGTHS), expected)

    exported = nn.to_onnx(layer, lengths=True, state=True)
    assert_close_with_dtypes(
        run(exported, x=x, lengths=LENGTHS, initial_h=h, initial_c=c), expected
    )


def test_the_batch_first_layout_matches_the_reference_evaluator():
    # ONNX Runtime refuses this layout.
    from onnx.reference import ReferenceEvaluator

    model = model_of("GRU", layout=1)
    x, h = normal(3, 5, 2), normal(3, 1, 4)
    y, final = ReferenceEvaluator(model).run(None, {"X": x, "h0": h, "lengths": None})
    assert_close_with_dtypes(
        call(nn.from_onnx(model)["rnn"], x, h, None), [y.reshape(3, 5, 4), final]
    )


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_deep_batch_first_export_computes_what_the_layer_does(kind, run):
    first = nn.from_onnx(model_of(kind, direction="bidirectional"))["rnn"]
    second = [w._replace(input=normal(8, w.input.shape[1])) for w in first.weights]
    layer = dataclasses.replace(first, weights=(*first.weights, *second[::-1]), time_major=False)
    x, (h, c), lengths = normal(3, 5, 2), normal(2, 3, 4, 4), np.array([5, 0, 3], np.int32)
    model = nn.to_onnx(layer, lengths=True, state=True)
    onnx.checker.check_model(model, full_check=True)
    actual = run(model, x=x, lengths=lengths, initial_h=h, initial_c=c)
    assert_close_with_dtypes(actual, call(layer, x, h, c, lengths))
    assert_close_with_dtypes(
        run(nn.to_onnx(layer), x=x), call(layer, x, 0 * h, 0 * c, np.full(3, 5, np.int32))
    )
    assert list(nn.from_onnx(model)) == ["layer_0", "layer_1"]


NAMES = st.sampled_from(["sigmoid", "tanh", "relu", "hard_sigmoid", "keras2_hard_sigmoid", None])


@given(
    kind=st.sampled_from(["lstm", "gru", "rnn"]),
    gate_activation=NAMES,
    settings=st.fixed_dictionaries(
        {"activation": NAMES, "heads": st.sampled_from([2, 1, 4])}
        | dict.fromkeys(["bias", "learn_initial_state", "bidirectional"], st.booleans())
    ),
)
def test_an_export_reproduces_any_activations_heads_and_learned_state(
    run, kind, gate_activation, settings
):
    gated = {} if kind == "rnn" else {"gate_activation": gate_activation}
    layer, x, lengths = make(kind, **settings, **gated), normal(3, 3, 3), np.int32([3, 0, 2])
    model = nn.to_onnx(layer, lengths=True)
    onnx.checker.check_model(model, full_check=True)
    expected = layer(x, lengths=lengths, backend="reference")
    assert_close_with_dtypes(run(model, x=x, lengths=lengths), jax.tree.leaves(expected))
    (imported,) = nn.from_onnx(model, drop_stored_state=True).values()
    assert (
        imported.cell == layer.cell and (imported.weights[0].bias is not None) == settings["bias"]
    )


def test_weights_are_found_in_external_data_and_computed_for_a_node_in_a_branch(tmp_path):
    model = model_of("RNN")
    node = model.graph.node.pop()
    node.name, node.input[1] = "", "negated"
    branch = helper.make_graph([node], "branch", [], [])
    model.graph.node.append(helper.make_node("Neg", ["W"], ["negated"]))
    model.graph.node.append(helper.make_node("If", ["X"], [], then_branch=branch))
    path = tmp_path / "modèle.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_array_equal(nn.from_onnx(path)["Y"].weights[0].input, -normal(1, 4, 2)[0].T)
    with pytest.raises(ValueError, match="another file"):
        nn.from_onnx(path.read_bytes())


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("LSTM", {"clip": 3.0}, "clip=3.0"),
        ("LSTM", {"input_forget": 1}, "input_forget"),
        ("GRU", {"activations": ["Softsign", "Tanh"]}, "Softsign"),
        ("GRU", {"activations": ["HardSigmoid", "Tanh"], "activation_alpha": [0.25]}, "0.25"),
        ("GRU", {"activations": ["Tanh", "HardSigmoid"], "activation_beta": [0.5, 0.0]}, "at most"),
        ("GRU", {"activations": ["Sigmoid"]}, "2 activations for each direction"),
        ("RNN", {"activations": ["Affine"]}, r"Affine\(1, 0\)"),
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Relu"]}, "candidate and output"),
        ("RNN", {"activations": ["Tanh", "Relu"], "direction": "bidirectional"}, "Relu"),
        ("RNN", {"direction": "sideways"}, "sideways"),
        ("GRU", {"stored": {"B": normal(1, 12)}}, r"B \('B'\) of shape \[1, 24\]"),
        ("GRU", {"stored": {"R": normal(1, 9, 3)}}, r"R \('R'\) of shape \[1, gates, 4\]"),
        ("LSTM", {"stored": {"c0": normal(1, 3, 4)}}, "initial_c"),
        ("GRU", {"stored": {"lengths": LENGTHS}}, "sequence_lens.*drop_stored_lengths"),
        ("GRU", {"stored": {"lengths": 0 * LENGTHS}}, "sequence_lens"),
        ("LSTM", {"domain": "com.example"}, "com.example.LSTM"),
    ],
)
def test_what_cannot_be_honoured_is_named_with_its_node(kind, change, message):
    with pytest.raises(ValueError, match=f"node 'rnn'.*{message}"):
        nn.from_onnx(model_of(kind, **change))


def test_a_stored_state_is_accepted_if_zero_or_dropped():
    assert list(nn.from_onnx(model_of("GRU", stored={"h0": np.zeros((1, 3, 4), "f")}))) == ["rnn"]
    stored = model_of("GRU", stored={"h0": normal(1, 3, 4)})
    assert list(nn.from_onnx(stored, drop_stored_state=True)) == ["rnn"]


def test_stored_lengths_are_dropped_only_by_their_own_word():
    model = model_of("GRU", stored={"lengths": LENGTHS})
    assert list(nn.from_onnx(model, drop_stored_lengths=True)) == ["rnn"]
    with pytest.raises(ValueError, match="sequence_lens"):
        nn.from_onnx(model, drop_stored_state=True)


def test_models_without_usable_weights_are_explained():
    model = model_of("GRU")
    model.graph.node[0].input[1] = "X"
    for source, message in [(model, "W .* stored"), (b"not ONNX", "not an ONNX"), (b"", "node")]:
        with pytest.raises(ValueError, match=message):
            nn.from_onnx(source)


def test_what_onnx_lacks_is_refused_by_name():
    weights = nn.from_onnx(model_of("LSTM"))["rnn"].weights[0]
    weights = weights._replace(projection=normal(4, 4), gain=normal(16))
    with pytest.raises(ValueError, match="projection or layer_norm or zoneout"):
        nn.to_onnx(nn.LSTM(weights=(weights,), zoneout=0.1))
