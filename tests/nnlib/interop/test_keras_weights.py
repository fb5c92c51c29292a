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
        ("GRU", True, {}, True),
        ("GRU", False, {"reset_after": False}, True),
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
        imported.append(nn.from_keras(theirs.get_weights(), activation=settings.get("activation")))
    for ours in imported:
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
        (make(layers, "GRU", activation="relu"), ValueError, "activation.*'relu'"),
        (make(layers, "GRU", recurrent_activation="hard_sigmoid"), ValueError, "hard_sigmoid"),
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


@pytest.mark.parametrize("version", ["2.2.4", np.bytes_("2.0.8"), "2.3.0", "2.15.0"])
def test_weights_in_a_file_from_when_gates_were_hard_sigmoids_are_refused(version, tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "weights.h5", "w") as file:
        file.attrs["keras_version"] = version

        def weights(width):
            shapes = (2, 4), (1, 4), (width,)
            return [file.create_dataset(None, data=RNG.normal(size=shape)) for shape in shapes]

        assert isinstance(nn.from_keras(weights(8)), nn.LSTM)  # cuDNN never had them.
        if version in ("2.3.0", "2.15.0"):
            assert isinstance(nn.from_keras(weights(4)), nn.LSTM)
        else:
            with pytest.raises(ValueError, match=r"Keras 2\.[02].*hard_sigmoid"):
                nn.from_keras(weights(4))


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
