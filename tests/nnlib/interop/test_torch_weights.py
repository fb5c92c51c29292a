import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recurrent_oracle import assert_close_with_dtypes, make, normal

import nnlib as nn

LENGTHS = np.array([5, 2, 3])


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def zeros(gates, **others):
    """The state dict of a layer with one unit, zero but for `others`."""
    weights = {f"weight_{name}_l0": np.zeros((gates, 1)) for name in ("ih", "hh")}
    biases = {f"bias_{name}_l0": np.zeros(gates) for name in ("ih", "hh")}
    return weights | biases | {name: np.array(value, float) for name, value in others.items()}


def run_module(torch, module, x, state):
    """Packed, and with the state batch first on both sides."""
    utils = torch.nn.utils.rnn
    packed = utils.pack_padded_sequence(torch.tensor(x), LENGTHS, module.batch_first, False)
    with torch.no_grad():
        outputs, state = module(
            packed, jax.tree.map(lambda s: torch.tensor(s.swapaxes(0, 1)), state)
        )
    outputs, _ = utils.pad_packed_sequence(outputs, module.batch_first)
    return outputs.numpy(), jax.tree.map(lambda s: s.numpy().swapaxes(0, 1), state)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
        ("GRU", {"bias": False, "batch_first": True}),
        ("RNN", {"bidirectional": True, "nonlinearity": "relu"}),
    ],
)
def test_both_ways_match_pytorch_on_ragged_batches(torch, kind, settings):
    torch.manual_seed(0)
    module, rng = getattr(torch.nn, kind)(6, 4, **settings), np.random.default_rng(0)
    layer = nn.from_torch(
        module.state_dict(), batch_first=module.batch_first, activation=settings.get("nonlinearity")
    )
    x = rng.normal(size=(3, 5, 6) if module.batch_first else (5, 3, 6)).astype("f")
    count = module.num_layers * (1 + module.bidirectional)
    h, c = (rng.normal(size=(3, count, size)).astype("f") for size in (module.proj_size or 4, 4))
    state = (h, c) if kind == "LSTM" else h
    expected = run_module(torch, module, x, state)
    assert_close_with_dtypes(
        layer(x, nn.LSTMState(h, c) if kind == "LSTM" else h, lengths=LENGTHS), expected
    )

    returned = getattr(torch.nn, kind)(6, 4, **settings)
    returned.load_state_dict(nn.to_torch(layer))
    assert_close_with_dtypes(run_module(torch, returned, x, state), expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "projection"), [("LSTM", 2), ("GRU", 0)])
def test_heads_and_a_missing_bias_become_zeros(torch, kind, projection):
    ours, theirs = ({name: 2} if projection else {} for name in ("projection", "proj_size"))
    layer, x = make(kind, 3, 6, heads=2, bias=False, **ours), normal(2, 4, 3)
    module = getattr(torch.nn, kind)(3, 6, batch_first=True, **theirs)
    module.load_state_dict(nn.to_torch(layer, bias=True))
    assert_close_with_dtypes(
        module(torch.tensor(x))[0].detach().numpy(), layer(x, backend="reference")[0]
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 1, None])
def test_normalised_and_pruned_weights_are_folded(torch, dim):
    from torch.nn.utils import parametrizations, prune, weight_norm

    torch.manual_seed(0)
    cell = torch.nn.LSTMCell(2, 3)
    parametrizations.weight_norm(cell, "weight_ih", dim)
    weight_norm(cell, "bias_hh", None if dim else dim)
    prune.random_unstructured(cell, "bias_ih", 0.5)
    prune.random_unstructured(cell, "weight_hh", 0.2)
    weight_norm(cell, "weight_hh_orig", dim)
    x, h = torch.randn(4, 2), torch.randn(4, 3)
    with torch.no_grad():
        for parameter in cell.parameters():
            parameter.add_(torch.randn_like(parameter) / 2)
        cell(x)  # PyTorch's hooks settle only in a second call.
        expected = cell(x, (h, h))[0].numpy()
    layer = nn.from_torch(cell.state_dict(prefix="rnn."), "rnn", batch_first=True)
    assert_close_with_dtypes(layer.step(x.numpy(), (h.numpy()[:, None],) * 2)[0], expected)


def test_other_parametrizations_are_refused(torch):
    for wrap in torch.nn.utils.spectral_norm, torch.nn.utils.parametrizations.orthogonal:
        weights = wrap(torch.nn.GRU(2, 3), "weight_hh_l0").state_dict()
        with pytest.raises(ValueError, match="weight_hh_l0.*remove any other parametrization"):
            nn.from_torch(weights, batch_first=True)


def test_a_cell_inside_a_model_is_found_by_prefix_and_copied(torch):
    model = torch.nn.ModuleDict({"cell": torch.nn.GRUCell(2, 3), "cell2": torch.nn.GRUCell(4, 5)})
    layer = nn.from_torch(dict(model.named_parameters()), "cell", batch_first=True)
    x, h = torch.randn(4, 2), torch.randn(4, 3)
    with torch.no_grad():
        expected = model["cell"](x, h).numpy()
        for parameter in model.parameters():
            parameter.zero_()
    assert_close_with_dtypes(layer.step(x.numpy(), h.numpy()[:, None])[0], expected)
    assert "rnn.weight_ih_l0" in nn.to_torch(layer, "rnn")


def test_bfloat16_tensors_lose_nothing(torch):
    weights = torch.nn.RNN(2, 3).bfloat16().state_dict()
    (ours,) = nn.from_torch(weights, batch_first=True, activation="tanh").weights
    assert ours.input.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float32(ours.input), weights["weight_ih_l0"].float().T)
    total = weights["bias_ih_l0"].float() + weights["bias_hh_l0"].float()
    np.testing.assert_array_equal(ours.bias, total)


@pytest.mark.parametrize(
    ("weights", "start", "expected"),
    [
        (zeros(4, bias_ih_l0=[0, 0, 0.5, 0], bias_hh_l0=[0, 0, 0.5, 0]), 0, 0.3808),
        (zeros(4), 1, 0.5),
        (zeros(3, bias_hh_l0=[0, 0, 1]), 0, 0.2311),
        (zeros(3, bias_ih_l0=[0, 2, 0]), 1, 0.8808),
    ],
    ids=["biases add", "no forget bias", "reset scales b_hn", "z keeps the state"],
)
def test_pytorchs_conventions_hold_in_cases_worked_by_hand(weights, start, expected):
    layer = nn.from_torch(weights, batch_first=True)
    state = np.full((1, 1), start, "f")
    state = nn.LSTMState(state, state) if isinstance(layer, nn.LSTM) else state
    _, state = layer.step(np.zeros(1, "f"), state)
    assert jax.tree.leaves(state)[-1].item() == pytest.approx(expected, abs=1e-4)


@given(
    gates=st.sampled_from([1, 3, 4]), layers=st.integers(1, 11), both=st.booleans(), data=st.data()
)
def test_structure_is_read_from_keys_in_any_order_and_a_missing_one_is_named(
    gates, layers, both, data
):
    width = 2 if both else 1
    weights = {
        key.replace("l0", f"l{layer}{way}"): np.full(array.shape, float(layer))
        for key, array in zeros(gates, weight_ih_l0=np.zeros((gates, width))).items()
        for layer in range(layers)
        for way in ["", "_reverse"][:width]
    }
    keys = data.draw(st.permutations(list(weights)))
    layer = nn.from_torch({key: weights[key] for key in keys}, batch_first=True, activation="tanh")
    assert type(layer) is {1: nn.RNN, 3: nn.GRU, 4: nn.LSTM}[gates]
    assert [np.asarray(w.input)[0, 0] for w in layer.weights] == [*np.arange(layers).repeat(width)]
    with pytest.raises(ValueError, match=rf"missing keys \['{keys[0]}'\]"):
        nn.from_torch({key: weights[key] for key in keys[1:]}, batch_first=True)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (zeros(4, weight_hh_l0_raw=0), ValueError, r"stray keys \['weight_hh_l0_raw'\]"),
        (zeros(4, bias_hh_l0=[0]), ValueError, r"bias_hh_l0 of shape \[4\], but got float64\[1\]"),
        (zeros(4, weight_hh_l0=[0]), ValueError, "weight_hh_l0 of shape"),
        (zeros(4, w_v=[[1, 2]] * 2, w_g=[[1, 2]] * 2), ValueError, r"w_g of shape \[2, 1\]"),
        (zeros(4, w_orig=[1, 2], w_mask=[1]), ValueError, r"w_mask of shape \[2\]"),
        (zeros(2), ValueError, "holds 2 for 1 units"),
        (zeros(1), ValueError, "activation"),
        (zeros(3) | {"weight_ih_l0": np.zeros((3, 1), np.int8)}, TypeError, "weight_ih_l0"),
        ({"encoder.weight_hh_l0": 0}, ValueError, r"under \['encoder.'\]"),
        ("model.pt", TypeError, "opens no file"),
    ],
)
def test_bad_state_dicts_are_named(weights, error, message):
    with pytest.raises(error, match=message):
        nn.from_torch(weights, batch_first=True)


def test_what_pytorch_lacks_is_refused_by_name():
    lstm = nn.from_torch(zeros(4), batch_first=True)
    extras = lstm.weights[0]._replace(peephole=np.zeros((3, 1)), gain=np.ones(4))
    for layer, name in [
        (nn.LSTM(weights=(extras,), reverse=True), "peephole or reverse or layer_norm"),
        (nn.GRU(weights=lstm.weights, reset_after=False), "reset_after=False"),
        (nn.RNN(weights=lstm.weights, activation="sigmoid"), "sigmoid"),
        (make("lstm", activation="relu"), "activation, as in PyTorch's LSTM, to be 'tanh'.*relu"),
        (make("gru", gate_activation="hard_sigmoid"), "gate_activation.*hard_sigmoid"),
        (make("gru", learn_initial_state=True), "learn_initial_state"),
    ]:
        with pytest.raises(ValueError, match=name):
            nn.to_torch(layer)
    with pytest.raises(TypeError, match="dict"):
        nn.to_torch({})
    biased = nn.from_torch(zeros(3, bias_hh_l0=[0, 0, 0.5]), batch_first=True)
    with pytest.raises(ValueError, match="zero for bias=False.*0.5"):
        nn.to_torch(biased, bias=False)


def test_importing_arrays_needs_no_other_library(monkeypatch):
    for name in ("torch", "keras", "onnx"):
        monkeypatch.setitem(sys.modules, name, None)
    assert isinstance(nn.from_torch(zeros(3), batch_first=True), nn.GRU)
    assert isinstance(nn.from_keras([np.ones((1, 4)), np.ones((1, 4))]), nn.LSTM)
    with pytest.raises(ImportError, match="pip install onnx"):
        nn.from_onnx(b"")
