"""Time the linear recurrences beside plain JAX and the authors' packages, forward with backward.

The packages are optional:  pip install --no-deps minGRU-pytorch xlstm mlstm_kernels einops

"Scratch" is nnlib's scratch memory over a plain scan's.
"""

from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.nn import log_sigmoid, sigmoid, softplus
from peers import KEY, normal, with_backward
from timing import compiled, in_turns, print_header, print_row, run_chosen

import nnlib as nn

DIAGONAL_SHAPES = (8, 2048, 128), (1, 16384, 64), (64, 128, 64), (16, 512, 256)  # B, T, H
MATRIX_SHAPES = (4, 512, 4, 64), (16, 256, 2, 32), (1, 2048, 2, 96)  # B, T, heads, K
USUAL_LENGTH = 2048


def scan_over_time(step, state, *inputs):
    time_first = jax.tree.map(lambda x: x.swapaxes(0, 1), inputs)
    return lax.scan(lambda state, x: step(state, *x), state, time_first)[1].swapaxes(0, 1)


def by_scan(a, b):
    return scan_over_time(lambda h, a, b: (a * h + b,) * 2, jnp.zeros_like(b[:, 0]), a, b)


def by_associative_scan(a, b):
    return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), axis=1)[1]


def plain_mingru(recurrence, layer, x):
    (weights,) = layer.weights
    z, candidate = jnp.split(x @ weights.input + weights.bias, 2, -1)
    z, candidate = sigmoid(z), jnp.where(candidate >= 0, candidate + 0.5, sigmoid(candidate))
    return recurrence(1 - z, z * candidate)


def plain_rglru(recurrence, layer, x):
    (weights,) = layer.weights
    r, i, u = jnp.split(x @ weights.input + weights.bias, 3, -1)
    a = jnp.exp(-8 * softplus(weights.parameters["decay"]) * sigmoid(r))
    return recurrence(a, jnp.sqrt(1 - a**2) * sigmoid(i) * u)


def plain_attention(q, k, v, log_decay, beta=None):
    def step(S, q, k, v, log_decay, beta):
        S *= jnp.exp(log_decay).reshape(*S.shape[:2], -1, 1)
        if beta is not None:
            v = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, S))
        S += k[..., None] * v[..., None, :]
        return S, jnp.einsum("bhk,bhkv->bhv", q, S)

    state = jnp.zeros((*k[:, 0].shape, v.shape[-1]))
    return scan_over_time(step, state, q, k, v, log_decay, beta)


def plain_mlstm(layer, x):
    def step(state, q, k, v, log_i, log_f):
        c, n, m = state
        new_m = jnp.maximum(log_f + m, log_i)
        i, f = jnp.exp(log_i - new_m)[..., None], jnp.exp(log_f + m - new_m)[..., None]
        c, n = f[..., None] * c + (i * k)[..., None] * v[..., None, :], f * n + i * k
        scale = jnp.maximum(abs((q * n).sum(-1)), jnp.exp(-new_m))[..., None]
        return nn.MLSTMState(c, n, new_m), jnp.einsum("bhk,bhkv->bhv", q, c) / scale

    linears = layer.query, layer.key, layer.value
    q, k, v = (linear(x).reshape(*x.shape[:2], layer.heads, -1) for linear in linears)
    gates = layer.input_gate(x), log_sigmoid(layer.forget_gate(x))
    h = scan_over_time(step, layer.initial_state(len(x)), q / q.shape[-1] ** 0.5, k, v, *gates)
    h = jax.nn.standardize(h, epsilon=1e-6).reshape(x.shape)
    return sigmoid(layer.output_gate(x)) * layer.gain * h


def in_torch(module, x):
    x = torch.tensor(np.asarray(x), requires_grad=True)
    cotangent = torch.randn_like(x)

    def run():
        outputs = module(x)
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        torch.autograd.grad(outputs, [x, *module.parameters()], cotangent)

    return run


def torch_mingru(x):
    from minGRU_pytorch import minGRU

    return in_torch(minGRU(x.shape[-1]), x)


def torch_mlstm(x, heads, kernel):
    """The authors' layer with its chunked kernel, less the projection that `nn.MLSTM` lacks."""
    from xlstm.xlstm_large import model

    backend = model.mLSTMBackendConfig(f"chunkwise--{kernel}", autocast_kernel_dtype="float32")
    sizes = {"embedding_dim": x.shape[-1], "num_heads": heads, "qk_dim_factor": 1}
    config = model.mLSTMLayerConfig(**sizes, gate_soft_cap=None, mlstm_backend=backend)
    layer = model.mLSTMLayer(config)
    layer.out_proj = torch.nn.Identity()
    return in_torch(layer, x)


def compare(title, cases):
    """A table. A case is a label, JAX functions with nnlib's first, their arguments, and peers.

    A peer is a list of calls, of which the fastest counts.
    """
    print(f"\n{title}\n")
    ratios = []
    for label, functions, arguments, peers in cases:
        programs = [compiled(with_backward(function), *arguments) for function in functions]
        ours, *plain = (jax.tree.leaves(program.run()) for program in programs)
        for a, b in zip(ours, plain[0], strict=True):
            assert np.linalg.norm(a - b) <= 1e-2 * (1 + np.linalg.norm(b)), f"{label} differs"
        rivals = {"plain JAX": [program.run for program in programs[1:]]} | peers
        calls = {(name, n): run for name, runs in rivals.items() for n, run in enumerate(runs)}
        times = in_turns({"nnlib": programs[0].run} | calls, rounds=3)
        best = [min(times[name, n] for n in range(len(runs))) for name, runs in rivals.items()]
        scratch = programs[0].scratch_bytes / max(1, programs[1].scratch_bytes)
        if not ratios:
            print_header("Size", "nnlib, ms", *(f"Over {name}" for name in rivals), "Scratch")
        ratios.append([seconds / times["nnlib"] for seconds in best] + [scratch])
        print_row(label, f"{1e3 * times['nnlib']:.2f}", *format_ratios(ratios[-1]))
    print_row(
        "Geometric mean",
        "",
        *format_ratios([mean_ratio(each) for each in zip(*ratios, strict=True)]),
    )


def mean_ratio(ratios):
    return geometric_mean(ratios) if all(ratios) else 0


def format_ratios(ratios):
    return *(f"{ratio:.1f}x" for ratio in ratios[:-1]), f"{ratios[-1]:.3f}"


def call(layer, x):
    return layer(x)[0]


def diagonal(a, b):
    return nn.linear_recurrence(a, b)[0]


def attend(arrays, v):
    return nn.linear_attention(v=v, **arrays)[0]


def attention_arguments(shape, per_key=False, delta=False):
    q, k, v, gates = normal(4, *shape)
    arrays = {"q": q, "k": k / jnp.linalg.norm(k, axis=-1, keepdims=True)}
    arrays["log_decay"] = log_sigmoid(3 + (gates if per_key else gates[..., 0]))
    return arrays | ({"beta": sigmoid(gates[..., 1])} if delta else {}), v, v


def recurrence():
    def case(shape):
        a, b = normal(2, *shape)
        return shape, [diagonal, by_scan, by_associative_scan], (sigmoid(a), b, b), {}

    compare("linear_recurrence (B, T, H)", map(case, DIAGONAL_SHAPES))


def diagonal_layers():
    def case(layer, plain, shape):
        x, width = normal(*shape), shape[-1]
        functions = [call, partial(plain, by_scan), partial(plain, by_associative_scan)]
        has_peer = layer is nn.MinGRU and find_spec("minGRU_pytorch")
        peers = {"minGRU-pytorch": [torch_mingru(x)]} if has_peer else {}
        return shape, functions, (layer.init(KEY, width, width), x, x), peers

    title = "MinGRU (B, T, H)"
    compare(title, map(partial(case, nn.MinGRU, plain_mingru), DIAGONAL_SHAPES))
    title = "RGLRU (B, T, H)"
    compare(title, map(partial(case, nn.RGLRU, plain_rglru), DIAGONAL_SHAPES))


def attention():
    functions = [attend, lambda arrays, v: plain_attention(v=v, **arrays)]
    kinds = {
        "a decay for each head": {},
        "a decay for each key": {"per_key": True},
        "the gated delta rule": {"delta": True},
    }
    for name, kind in kinds.items():
        title = f"linear_attention with {name} (B, T, heads, K)"
        compare(title, ((s, functions, attention_arguments(s, **kind), {}) for s in MATRIX_SHAPES))


def mlstm():
    def case(shape):
        x, heads = normal(*shape[:2], shape[2] * shape[3]), shape[2]
        layer = nn.MLSTM.init(KEY, x.shape[-1], x.shape[-1], heads=heads)
        kernels = ["native_autograd", "native_custbw"] if find_spec("xlstm") else []
        peers = {"xlstm, PyTorch": [torch_mlstm(x, heads, k) for k in kernels]} if kernels else {}
        return shape, [call, plain_mlstm], (layer, x, x), peers

    compare("MLSTM (B, T, heads, K)", map(case, MATRIX_SHAPES))


def length():
    def of_layer(layer, **options):
        weights = layer.init(KEY, 64, 64, **options)
        return call, lambda steps: (weights, *normal(2, 2, steps, 64))

    cases = {
        "linear_recurrence": (diagonal, lambda steps: tuple(sigmoid(normal(3, 2, steps, 64)))),
        "linear_attention": (attend, lambda steps: attention_arguments((2, steps, 2, 32))),
        **{layer.__name__: of_layer(layer) for layer in (nn.MinGRU, nn.RGLRU, nn.LRU)},
        **{x.__name__: of_layer(x, heads=2) for x in (nn.SLSTM, nn.MLSTM, nn.GatedDeltaNet)},
    }
    print(f"\nTen times the length, from T = {USUAL_LENGTH} (B = 2, H = 64); linear is 10\n")
    print_header("", "ms", "Time", "Scratch")
    for name, (function, arguments) in cases.items():
        short, long = (
            compiled(with_backward(function), *arguments(n * USUAL_LENGTH)) for n in (1, 10)
        )
        times = in_turns({"short": short.run, "long": long.run}, rounds=3)
        growth = times["long"] / times["short"], long.scratch_bytes / max(1, short.scratch_bytes)
        print_row(name, f"{1e3 * times['short']:.2f}", *(f"{ratio:.1f}" for ratio in growth))


if __name__ == "__main__":
    run_chosen(__doc__, recurrence, diagonal_layers, attention, mlstm, length)
