"""Time each sequence function in every way that it is called, on a small and a large input.

usage: python benchmarks/interfaces.py [NAME ...]
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from peers import KEY, normal
from timing import compiled, in_turns, print_header, print_machine, print_row

import nnlib as nn

SHAPES = (3, 12, 24), (12, 150, 192)  # B, T, H


def layer(kind, method=None, **options):
    return lambda x: (kind.init(KEY, *x.shape[-1:] * 2, **options), method or kind.__call__, x)


def one_step(kind, **options):
    return lambda x: layer(kind, kind.step, **options)(x[:, 0])


def function(call, prepare=lambda x: x):
    return lambda x: (None, lambda _, x: call(x), prepare(x))


def crf(method):
    return lambda x: (nn.CRF.init(KEY, x.shape[-1] // 4), method, x[..., ::4])


def labelled(loss):
    return lambda layer, x: loss(layer, x, np.zeros(x.shape[:-1], np.int32))


def leaky_scan(x):
    return nn.scan(lambda x, h: (h, jnp.tanh(0.9 * h + x)), np.zeros(x.shape[::2], "f"), x)


def in_heads(x):
    return x.reshape(*x.shape[:2], 4, -1)


def quantized(kind):
    return lambda x: (nn.quantize(layer(kind)(x)[0]), kind.__call__, x)


# For each: from an input `[B, T, H]`, the weights, a function of them and `x`, and that `x`.
CASES = {
    "LSTM": layer(nn.LSTM),
    "LSTM.inspect": layer(nn.LSTM, nn.LSTM.inspect),
    **{kind.__name__: layer(kind) for kind in (nn.MinGRU, nn.RGLRU, nn.SLSTM, nn.LRU)},
    **{kind.__name__: layer(kind, heads=4) for kind in (nn.MLSTM, nn.GatedDeltaNet)},
    **{f"{kind.__name__}.step": one_step(kind) for kind in (nn.LSTM, nn.LRU)},
    **{f"{kind.__name__}.step": one_step(kind, heads=4) for kind in (nn.MLSTM, nn.GatedDeltaNet)},
    "LayerNorm": lambda x: (nn.LayerNorm.init(KEY, x.shape[-1]), nn.LayerNorm.__call__, x),
    "linear_recurrence": function(partial(nn.linear_recurrence, 0.9)),
    "linear_attention": function(lambda x: nn.linear_attention(x, x, x), in_heads),
    "scan": function(leaky_scan),
    "linear_cross_entropy": layer(nn.Linear, labelled(nn.linear_cross_entropy)),
    "CRF.loss": crf(labelled(nn.CRF.loss)),
    "CRF.decode": crf(nn.CRF.decode),
    "CRF.marginals": crf(nn.CRF.marginals),
    "ctc_decode": function(partial(nn.ctc_decode, beams=4)),
    "quantized LSTM": quantized(nn.LSTM),
    "quantized Linear": quantized(nn.Linear),
}
NO_GRADIENT = "CRF.decode", "ctc_decode", "quantized LSTM", "quantized Linear"


def measure(name, shape):
    weights, call, x = CASES[name](normal(*shape))

    def total(weights, x):
        return sum(jnp.real(y).sum(dtype=float) for y in jax.tree.leaves(call(weights, x)))

    start = time.perf_counter()
    jax.block_until_ready(call(weights, x))
    first = time.perf_counter() - start
    in_thirds = x.reshape(3, -1, *x.shape[1:])
    contenders = {
        "jit": compiled(call, weights, x).run,
        "eager": partial(call, weights, x),
        "vmap": compiled(jax.vmap(call, (None, 0)), weights, in_thirds).run,
    }
    if name not in NO_GRADIENT:
        contenders["grad"] = compiled(jax.value_and_grad(total, (0, 1)), weights, x).run
    jitted, *others = in_turns(contenders, rounds=3, turn_seconds=0.02).values()
    ratios = [f"{seconds / jitted:.1f}" for seconds in others] + [""] * (3 - len(others))
    print_row(f"`{name}`", str(shape)[1:-1], f"{1e3 * jitted:.3g}", *ratios, f"{first:.2f}")


if __name__ == "__main__":
    print_machine()
    print_header("Call", "B, T, H", "`jit`, ms", "Eager", "`vmap`", "Gradient", "First call, s")
    for name in sys.argv[1:] or CASES:
        for shape in SHAPES:
            measure(name, shape)
