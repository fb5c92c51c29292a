"""`nn.scan` with padding and resets, over `lax.scan` of the same step without either."""

import argparse
import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import compiled, in_turns, print_header, print_machine, print_row

import nnlib as nn


def lstm(product, weights, x, state):
    h, c = state
    f, i, g, o = jnp.split(product(jnp.concatenate([x, h], -1), weights), 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return h, (h, c)


def convolve(x, filters):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=layout)


# For each: the product, its filter's size, and the shape of x.
CASES = {
    "LSTM, B=8 T=100 H=32": (jnp.matmul, (), (8, 100, 32)),
    "LSTM, B=32 T=100 H=128": (jnp.matmul, (), (32, 100, 128)),
    "LSTM, B=64 T=50 H=512": (jnp.matmul, (), (64, 50, 512)),
    "ConvLSTM, B=8 T=20 16×16×16": (convolve, (3, 3), (8, 20, 16, 16, 16)),
}


def plain_scan(step, state, x):
    state, outputs = jax.lax.scan(lambda state, x: step(x, state)[::-1], state, x.swapaxes(0, 1))
    return outputs.swapaxes(0, 1), state


def contenders(product, window, shape, backward):
    rng, (batch, steps, *_, width) = np.random.default_rng(0), shape
    x = jnp.asarray(rng.normal(size=shape), jnp.float32)
    weights = jnp.asarray(rng.normal(size=(*window, 2 * width, 4 * width)) / width, jnp.float32)
    lengths = jnp.asarray(rng.integers(steps // 2, steps + 1, batch))
    reset = jnp.asarray(rng.random((batch, steps)) < 0.05)

    def prepare(scan, **flags):
        def run(weights, x, flags):
            return scan(partial(lstm, product, weights), (jnp.zeros_like(x[:, 0]),) * 2, x, **flags)

        gradient = jax.grad(lambda *arguments: jnp.sum(run(*arguments)[0] ** 2), (0, 1))
        return compiled(gradient if backward else run, weights, x, flags).run

    return {
        "lax.scan": prepare(plain_scan),
        "Padding": prepare(nn.scan, lengths=lengths),
        "Padding and resets": prepare(nn.scan, lengths=lengths, reset=reset),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, all_ratios = parser.parse_args().rounds, []
    print_machine()
    print_header("Step", "Pass", "lax.scan (ms)", "With padding", "With padding and resets")
    for name, case in CASES.items():
        for backward in False, True:
            plain, *others = in_turns(contenders(*case, backward), rounds).values()
            all_ratios.append(ratios := [seconds / plain for seconds in others])
            kind = "with backward" if backward else "forward"
            print_row(name, kind, f"{1e3 * plain:.2f}", *(f"{ratio:.2f}" for ratio in ratios))
    means = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
    print_row("Geometric mean", "", "", *(f"{mean:.2f}" for mean in means))


if __name__ == "__main__":
    main()
