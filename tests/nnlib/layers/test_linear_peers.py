"""The same weights in the authors' packages. Each test is skipped unless its package is installed:

pip install --no-deps minGRU-pytorch recurrentgemma xlstm mlstm_kernels fla-core
pip install einops sentencepiece typeguard
"""

import runpy
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest
from linear_oracle import assert_close, expit
from recurrent_oracle import drawn, normal

import nnlib as nn

torch = pytest.importorskip("torch")
X = normal(2, 128, 8)


def make(layer, **options):
    return drawn(layer.init, 8, 8, **options)


def tensor(x):
    return torch.tensor(np.ascontiguousarray(x))


def assert_same(ours, theirs, tolerance=1e-4):
    """Outputs, and the gradient of `x`."""
    x, cotangent = tensor(X).requires_grad_(), normal(*X.shape, seed=9)
    expected = theirs(x)
    (d_x,) = torch.autograd.grad(expected, x, tensor(cotangent))
    outputs, pullback = jax.vjp(lambda x: ours(x)[0], X)
    assert_close(
        (outputs, pullback(cotangent)), (expected.detach().numpy(), d_x.numpy()), tolerance
    )


def test_mingru_equals_mingru_pytorch():
    theirs, ours = pytest.importorskip("minGRU_pytorch").minGRU(8), make(nn.MinGRU, bias=False)
    theirs.to_hidden_and_gate.weight.data = tensor(np.roll(ours.weights[0].input, 8, 1).T)
    assert_same(ours, theirs)


def test_rglru_equals_recurrentgemma():
    theirs, ours = pytest.importorskip("recurrentgemma.torch.layers").RGLRU(8, 1), make(nn.RGLRU)
    (w,) = ours.weights
    w.input[:, 16:], w.bias[16:] = np.eye(8), 0
    theirs.a_param.data = tensor(w.parameters["decay"])
    for gate, columns in (theirs.a_gate, slice(8)), (theirs.input_gate, slice(8, 16)):
        gate.w.data, gate.b.data = tensor(w.input[None, :, columns]), tensor(w.bias[None, columns])
    # At position 0 they leave out the factor sqrt(1 - a²), which the paper does not.
    assert_same(ours, lambda x: theirs(x, torch.ones(X.shape[:2], dtype=torch.int32))[0])


def test_slstm_equals_xlstm():
    cell = pytest.importorskip("xlstm.blocks.slstm.cell")
    config = cell.sLSTMCellConfig(hidden_size=8, num_heads=2, backend="vanilla", dtype="float32")
    theirs, ours = cell.sLSTMCell(config), make(nn.SLSTM, heads=2)
    (w,) = ours.weights
    blocks = w.recurrent.reshape(4, 4, 2, 4).transpose(2, 0, 1, 3)  # Head, from, gate, to.
    theirs._recurrent_kernel_.data = theirs._recurrent_kernel_ext2int(tensor(blocks))
    theirs._bias_.data.zero_()
    assert_same(
        ours, lambda x: theirs(x @ tensor(w.input) + tensor(w.bias))[0].swapaxes(1, 2).flatten(2)
    )


def test_mlstm_equals_xlstm():
    model, ours = pytest.importorskip("xlstm.xlstm_large.model"), make(nn.MLSTM, heads=2)
    backend = model.mLSTMBackendConfig(autocast_kernel_dtype="float32", eps=0)
    options = {"use_bias": True, "qk_dim_factor": 1, "gate_soft_cap": None}
    theirs = model.mLSTMLayer(model.mLSTMLayerConfig(8, 2, mlstm_backend=backend, **options))
    theirs.out_proj, theirs.multihead_norm.weight.data = torch.nn.Identity(), tensor(ours.gain)
    names = {"q": "query", "k": "key", "v": "value", "ogate_preact": "output_gate"}
    names |= {"igate_preact": "input_gate", "fgate_preact": "forget_gate"}
    for their_name, name in names.items():
        target, source = getattr(theirs, their_name), getattr(ours, name)
        target.weight.data, target.bias.data = tensor(source.weight.T), tensor(source.bias)
    assert_same(ours, lambda x: theirs(x)[0])


@pytest.mark.parametrize("rule", ["gla", "gated_delta_rule"])
def test_linear_attention_equals_flash_linear_attention(rule):
    if (package := find_spec("fla")) is None:
        pytest.skip("fla-core is not installed")
    # Importing the package needs Triton, and its plain references do not.
    module = runpy.run_path(Path(package.origin).parent / "ops" / rule / "naive.py")
    q, k, v, gates = normal(4, 2, 70, 2, 4)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    given = {"log_decay": -(gates**2)}
    if rule == "gated_delta_rule":
        given = {"beta": expit(gates[..., 0]), "log_decay": -(gates[..., 1] ** 2)}
    arguments = map(tensor, (q, k, v, *given.values()))
    expected = module[f"naive_recurrent_{rule}"](*arguments, output_final_state=True)
    assert_close(nn.linear_attention(q / 2, k, v, **given), [x.numpy() for x in expected])
