import json

import jax
import numpy as np
import pytest

import nnlib as nn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 5, 2)).astype("f")
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 1]], bool)


@pytest.fixture(scope="module")
def layers():
    return pytest.importorskip("keras").layers


def make(layers, kind, both=False, **settings):
    """A built layer with random weights. Keras's own initialisers are slow to compile."""
    blank = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    usual = {"return_sequences": True, "return_state": True}
    layer = getattr(layers, kind)(4, **blank | usual | settings)
    layer = layers.Bidirectional(layer) if both else layer
    layer.build(X.shape)
    layer.set_weights([RNG.normal(size=weight.shape) / 2 for weight in layer.get_weights()])
    return layer


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(
    ("kind", "both", "settings", "bare"),
    [
        ("LSTM", True, {}, True),
        ("LSTM", False, {"activation": "relu", "recurrent_activation": "hard_sigmoid"}, True),
        ("GRU", True, {}, True),
        ("GRU", False, {"activation": "linear", "recurrent_activation": "hard_sigmoid"}, True),
        ("GRU", False, {"reset_after": False, "activation": "relu"}, True),
        ("GRU", False, {"reset_after": False, "use_bias": False}, False),
        ("SimpleRNN", True, {"activation": "relu", "use_bias": False}, True),
        ("SimpleRNN", False, {"go_backwards": True, "return_sequences": False}, False),
    ],
)
def test_layers_and_their_weights_match_keras(layers, kind, both, settings, bare):
    theirs = make(layers, kind, both, **settings)
    # Keras lists each direction's h and c in turn.
    start = RNG.normal(size=(1 + both, 2 if kind == "LSTM" else 1, 3, 4)).astype("f")
    expected, *final = jax.jit(lambda x, state: theirs(x, initial_state=state, mask=MASK))(
        X, list(start.reshape(-1, 3, 4))
    )
    state = start.transpose(1, 2, 0, 3)
    state = nn.LSTMState(*state) if kind == "LSTM" else state[0]

    imported = [nn.from_keras(theirs)]
    if bare:
        names = {
            "activation": settings.get("activation"),
            "gate_activation": settings.get("recurrent_activation"),
        }
        imported.append(nn.from_keras(theirs.get_weights(), **names))
    for ours in imported:
        assert (ours.weights[0].bias is not None) == settings.get("use_bias", True)
        outputs, end = ours(X, state, mask=MASK)
        end = np.array(jax.tree.leaves(end)).transpose(2, 0, 1, 3).reshape(-1, 3, 4)
        np.testing.assert_allclose(end, final, atol=1e-5)
        if theirs.return_sequences:
            np.testing.assert_allclose(np.array(outputs)[MASK], np.array(expected)[MASK], atol=1e-5)


def test_settings_that_cannot_be_represented_are_named(layers):
    relu = make(layers, "SimpleRNN", activation="relu", go_backwards=True)
    mixed = layers.Bidirectional(make(layers, "SimpleRNN"), backward_layer=relu)
    mixed.build(X.shape)
    summed = make(layers, "GRU", both=True)
    summed.merge_mode = "sum"
    for layer, error, message in [
        (make(layers, "GRU", activation="selu"), ValueError, "activation.*'selu'"),
        (make(layers, "GRU", recurrent_activation="gelu"), ValueError, "gate_activation.*gelu"),
        (make(layers, "GRU", go_backwards=True), ValueError, "go_backwards"),
        (make(layers, "LSTM", stateful=True), ValueError, "stateful.*pass each call's state"),
        (make(layers, "GRU", both=True, stateful=True), ValueError, "stateful"),
        (summed, ValueError, "merge_mode"),
        (mixed, ValueError, "backward layer's activation"),
        (layers.LSTM(4), ValueError, "built"),
        (layers.Dense(4), TypeError, "Dense"),
        (layers.RNN([layers.GRUCell(4)] * 2), TypeError, "StackedRNNCells"),
    ]:
        with pytest.raises(error, match=message):
            nn.from_keras(layer)
    with pytest.raises(ValueError, match="gate_activation, as in the layer, to be 'sigmoid'"):
        nn.from_keras(make(layers, "GRU"), gate_activation="hard_sigmoid")


def test_keras_2s_hard_sigmoid_is_told_by_its_slope(layers):
    def hard_sigmoid(x):
        return jax.numpy.clip(0.2 * x + 0.5, 0, 1)

    theirs = make(layers, "LSTM", recurrent_activation="hard_sigmoid", unroll=True)
    config = theirs.cell.get_config()
    theirs.cell.recurrent_activation, theirs.cell.get_config = hard_sigmoid, lambda: config
    bare = nn.from_keras(theirs.get_weights(), gate_activation="keras2_hard_sigmoid")
    for ours in nn.from_keras(theirs), bare:
        np.testing.assert_allclose(ours(X)[0], jax.jit(theirs)(X)[0], atol=1e-5)


def test_a_stateful_layer_is_reproduced_by_passing_its_state_on(layers):
    theirs = make(layers, "SimpleRNN", stateful=True, return_state=False, unroll=True)
    ours, state = nn.from_keras(theirs, drop_stored_state=True), None
    for _ in range(2):
        outputs, state = ours(X, state)
        np.testing.assert_allclose(outputs, theirs(X), atol=1e-5)


@pytest.mark.parametrize(("gates", "directions"), [(4, 1), (4, 2), (3, 1)])
def test_cudnn_weights_are_those_that_keras_converts_them_from(gates, directions):
    plain, cudnn = [], []
    for _ in range(directions):
        kernel, recurrent, bias = (RNG.normal(size=(rows, gates * 4)) for rows in (3, 4, 2))
        plain += [kernel, recurrent, bias if gates == 3 else bias.sum(0)]
        # As Keras 2 does when it loads a plain layer's weights into a CuDNNLSTM or CuDNNGRU.
        cudnn += [
            np.hstack([each.T.reshape(each.shape) for each in np.hsplit(kernel, gates)]),
            np.hstack([each.T for each in np.hsplit(recurrent, gates)]),
            bias.ravel(),
        ]
    jax.tree.map(np.testing.assert_allclose, nn.from_keras(cudnn), nn.from_keras(plain))


def from_file(folder, version, shapes, configs=(), **stated):
    """A layer from datasets of these shapes, in a file whose model has these LSTMs."""
    with pytest.importorskip("h5py").File(folder / "weights.h5", "w") as file:
        file.attrs["keras_version"] = version
        if configs:
            model = [{"class_name": "LSTM", "config": config} for config in configs]
            model.append({"class_name": "Dense", "config": {"activation": "softmax"}})
            file.attrs["model_config"] = json.dumps({"config": {"layers": model}})
        weights = [file.create_dataset(None, data=RNG.normal(size=shape)) for shape in shapes]
        return nn.from_keras(weights, **stated)


LSTM, CUDNN = [(2, 4), (1, 4), (4,)], [(2, 4), (1, 4), (8,)]
HARD, SOFT = ({"recurrent_activation": name} for name in ("hard_sigmoid", "sigmoid"))


@pytest.mark.parametrize(
    ("version", "shapes", "configs", "stated", "expected"),
    [
        ("2.2.4", LSTM, [], None, "keras2_hard_sigmoid"),
        (np.bytes_("2.0.8"), LSTM, [], None, "keras2_hard_sigmoid"),
        ("2.2.4", LSTM, [], "sigmoid", "sigmoid"),
        ("2.2.4", CUDNN, [], None, "sigmoid"),
        ("2.2.4", LSTM, [SOFT, SOFT], None, "sigmoid"),
        ("1.2.2", LSTM, [{"inner_activation": "sigmoid"}], None, "sigmoid"),
        ("2.3.0", LSTM, [], None, "sigmoid"),
        ("2.15.0", LSTM, [], None, "sigmoid"),
        ("2.15.0", LSTM, [HARD], None, "keras2_hard_sigmoid"),
        ("2.15.0", LSTM, [HARD, SOFT], "hard_sigmoid", "keras2_hard_sigmoid"),
        ("3.1.0", LSTM, [HARD], None, "hard_sigmoid"),
    ],
)
def test_a_file_tells_what_its_gates_were(version, shapes, configs, stated, expected, tmp_path):
    layer = from_file(tmp_path, version, shapes, configs, gate_activation=stated)
    assert (layer.activation, layer.gate_activation) == ("tanh", expected)


def test_a_simple_rnn_of_keras_2_has_that_versions_hard_sigmoid(tmp_path):
    layer = from_file(tmp_path, "2.2.4", [(2, 1), (1, 1)], activation="hard_sigmoid")
    assert layer.activation == "keras2_hard_sigmoid"


def test_an_old_gru_without_a_bias_resets_before_the_product(tmp_path):
    layers = [from_file(tmp_path, version, [(2, 3), (1, 3)]) for version in ("2.2.4", "2.15.0")]
    assert [layer.reset_after for layer in layers] == [False, True]


@pytest.mark.parametrize(("version", "configs"), [("2.2.4-tf", []), ("2.15.0", [HARD, SOFT])])
def test_a_file_that_leaves_its_gates_in_doubt_is_refused(version, configs, tmp_path):
    with pytest.raises(ValueError, match="needs gate_activation=.*hard_sigmoid', 'sigmoid'"):
        from_file(tmp_path, version, LSTM, configs)


def test_a_model_that_keras_saved_imports_from_its_datasets(layers, tmp_path):
    keras, h5py = pytest.importorskip("keras"), pytest.importorskip("h5py")
    settings = {"activation": "relu", "recurrent_activation": "hard_sigmoid"}
    theirs = make(layers, "GRU", name="gru", return_state=False, unroll=True, **settings)
    keras.Sequential([keras.Input(X.shape[1:]), theirs]).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5") as file:
        group = file["model_weights/gru"]
        ours = nn.from_keras([group[name] for name in group.attrs["weight_names"]])
    np.testing.assert_allclose(ours(X)[0], jax.jit(theirs)(X), atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4), (4, 4), (4,)], "activation"),
        ([(2, 16), (4, 16), (2, 16)], r"bias of shape \[16\]"),
        ([(2, 12), (4, 16)], r"kernel of shape \[2, 16\]"),
        ([(2, 16), (4, 16), (4, 16), (4, 16)], r"backward kernel of shape \[2, 16\]"),
        ([(2, 16)], r"shapes \[\(2, 16\)\]"),
    ],
)
def test_bad_weights_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        nn.from_keras([np.zeros(shape) for shape in shapes])
