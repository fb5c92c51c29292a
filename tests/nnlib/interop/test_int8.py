"""Importing LSTMs that PyTorch and ONNX Runtime have quantized."""

import numpy as np
import pytest
from recurrent_oracle import assert_close, make, normal

import nnlib as nn
from cells.quantized import is_quantized

ROUNDED_ROWS = 0.03  # Each library also rounds `x` and `h` to eight bits, in its own way.
X = normal(2, 6, 5)


@pytest.mark.filterwarnings("ignore")  # PyTorch warns that its quantization is moving.
@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_pytorchs_int8_lstm_keeps_its_integers(config):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(5, 5, bidirectional=True, batch_first=True)
    tools = torch.ao.quantization
    (module,) = tools.quantize_dynamic(torch.nn.Sequential(lstm), {"0": getattr(tools, config)})
    layer = nn.from_torch(module.get_weight() | module.get_bias(), batch_first=True)
    theirs = module.get_weight()["weight_hh_l0_reverse"]
    assert is_quantized(layer.weights[1].recurrent)
    assert_close(nn.to_torch(layer)["weight_hh_l0_reverse"], theirs.dequantize(), 1e-7)
    assert_close(layer(X)[0], module(torch.from_numpy(X))[0], ROUNDED_ROWS)
    with pytest.raises(ValueError, match=r"get_weight\(\) \| module.get_bias"):
        nn.from_torch(module.state_dict(), batch_first=True)


@pytest.mark.parametrize(
    ("kind", "per_channel"), [("QInt8", False), ("QInt8", True), ("QUInt8", True)]
)
def test_onnxruntimes_int8_lstm_imports(kind, per_channel, tmp_path):
    runtime, tools = map(pytest.importorskip, ["onnxruntime", "onnxruntime.quantization"])
    original, path = make("lstm", 5, 6, bidirectional=True, time_major=True), tmp_path / "int8.onnx"
    options = {"weight_type": tools.QuantType[kind], "per_channel": per_channel}
    tools.quantize_dynamic(nn.to_onnx(original), path, **options)
    (layer,) = nn.from_onnx(path).values()
    assert is_quantized(layer.weights[0].input)
    session = runtime.InferenceSession(path)
    (expected, *_) = session.run(None, {session.get_inputs()[0].name: X})
    assert_close(layer(X)[0], expected, ROUNDED_ROWS)
    assert np.abs(np.asarray(layer.weights[1].input) - original.weights[1].input).max() < 0.01
