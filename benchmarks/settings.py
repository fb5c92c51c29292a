"""Time each setting of the recurrent layers beside the same cell written as a plain scan.

Also a user's cell beside the built-in LSTM, and `remat`. All are forward with backward.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from peers import KEY, nnlib_layer, normal, with_backward
from timing import compiled, in_turns, print_header, print_row, run_chosen

import nnlib as nn

SHAPES = (200, 4, 48), (100, 32, 128), (30, 24, 400)
COLUMNS = [", ".join(map(str, shape)) for shape in SHAPES]


def plain_scan(layer, x, key=None, reset=None):
    """One layer as a researcher would write it: every product inside the step."""
    (w,), (h, *c) = layer.weights, (s[:, 0] for s in jax.tree.leaves(layer.initial_state(len(x))))
    rate = layer.recurrent_dropout
    kept = jax.random.bernoulli(key, 1 - rate, h.shape) / (1 - rate) if rate else 1

    def lstm(x, h, c):
        totals = (x @ w.input + (h * kept) @ w.recurrent).reshape(len(x), 4, -1)
        if w.gain is not None:
            totals = jax.nn.standardize(totals) * w.gain.reshape(4, -1)
        f, i, g, o = jnp.unstack(totals + w.bias.reshape(4, -1), axis=1)
        if w.peephole is not None:
            f, i = f + w.peephole[0] * c, i + w.peephole[1] * c
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o if w.peephole is None else o + w.peephole[2] * c) * jnp.tanh(c)
        return h if w.projection is None else h @ w.projection, c

    def gru_reset_before(x, h):
        def gate(j, rows):
            columns = slice(j * h.shape[1], (j + 1) * h.shape[1])
            total = xw[:, columns] + rows @ w.recurrent[:, columns]
            if w.gain is not None:
                total = jax.nn.standardize(total) * w.gain[columns]
            return total + w.bias[columns]

        xw = x @ w.input
        r, z = sigmoid(gate(0, h)), sigmoid(gate(1, h))
        return ((1 - z) * jnp.tanh(gate(2, r * h)) + z * h,)

    def rnn(x, h):
        return (jnp.tanh(x @ w.input + h @ w.recurrent + w.bias),)

    def step(state, inputs):
        x, key, reset = inputs
        if reset is not None:
            state = [jnp.where(reset[:, None], 0, part) for part in state]
        new = {nn.LSTM: lstm, nn.GRU: gru_reset_before, nn.RNN: rnn}[type(layer)](x, *state)
        if layer.zoneout:
            keys = jax.random.split(key, len(state))
            stay = [
                jax.random.bernoulli(k, layer.zoneout, s.shape)
                for k, s in zip(keys, state, strict=True)
            ]
            new = tuple(map(jnp.where, stay, state, new))
        return new, new[0]

    keys = jax.random.split(key, x.shape[1]) if layer.zoneout else None
    inputs = x.swapaxes(0, 1), keys, None if reset is None else reset.T
    return jax.lax.scan(step, (h, *c), inputs, reverse=layer.reverse)[1].swapaxes(0, 1)


def lstm_by_a_user(c, f, i, g, o):
    c = f * c + i * g
    return c, o * jnp.tanh(c)


def slstm(memory, z, i, f, o):
    c, n, m = memory
    new_m = jnp.maximum(f + m, i)
    i, f = jnp.exp(i - new_m), jnp.exp(f + m - new_m)
    c, n = f * c + i * z, f * n + i
    return (c, n, new_m), o * c / n


def coupled(c, f, g, o):
    return lstm_by_a_user(c, f, 1 - f, g, o)


def outputs(layer, x, key):
    return layer(x, key=key)[0]


def program(apply, layer, x):
    def run(layer, x, cotangent, key):
        return with_backward(partial(apply, key=key))(layer, x, cotangent)

    return compiled(run, layer, x, x[..., : layer.output_size], KEY).run


def print_ratios(name, pair, shapes=SHAPES):
    """A row of the first program's time over the second's, for each shape."""
    ratios = []
    for steps, batch, width in shapes:
        x = normal(batch, steps, width)
        seconds = in_turns({i: program(*each, x) for i, each in enumerate(pair(width))}, 3)
        ratios.append(f"{seconds[0] / seconds[1]:.2f}x")
    print_row(name, *ratios)


def label(kind, options):
    return ", ".join([kind.__name__, *(f"`{name}={value}`" for name, value in options.items())])


def make(kind, width, options):
    """A projection halves the width."""
    halved = {"projection": width // 2} if "projection" in options else {}
    return kind.init(KEY, width, width, **options | halved)


def settings():
    print_header("Speed-up over a plain scan at T, B, H", *COLUMNS)
    shared = {"layer_norm": True, "zoneout": 0.2}
    for kind, options in [
        (nn.RNN, {}),
        (nn.LSTM, {"recurrent_dropout": 0.2}),
        (nn.LSTM, {"layer_norm": True}),
        (nn.LSTM, shared | {"peephole": True, "projection": "H/2"}),
        (nn.GRU, shared | {"reset_after": False}),
    ]:

        def pair(width, kind=kind, options=options):
            layer = make(kind, width, options)
            return (plain_scan, layer), (outputs, layer)

        print_ratios(label(kind, options), pair)


def costs():
    shapes = (*SHAPES, (50, 1, 512), (40, 16, 512))
    print_header("Time over the plain layer's at T, B, H", *(str(s)[1:-1] for s in shapes))
    for kind, options in [
        (nn.LSTM, {"layer_norm": True}),
        (nn.LSTM, {"peephole": True}),
        (nn.LSTM, {"projection": "H/2"}),
        (nn.LSTM, {"zoneout": 0.2}),
        (nn.GRU, {"reset_after": False}),
        (nn.LSTM, {"heads": 4}),
    ]:

        def pair(width, kind=kind, options=options):
            return (outputs, make(kind, width, options)), (outputs, make(kind, width, {}))

        print_ratios(label(kind, options), pair, shapes)


def against_xla():
    """The cases in which a kernel has least to gain."""

    def whole(backend, layer, x):
        return with_backward(lambda layer, x: layer(x, backend=backend)[0])(layer, x, x)

    def per_example(backend, layer, x):
        return jax.vmap(partial(whole, backend, layer))(x)

    def inference(backend, layer, x):
        return layer(x, backend=backend)

    sizes = (1, 32), (1, 128), (8, 64), (32, 128), (16, 400), (256, 64)
    print_header("Speed-up of `auto` over `xla` at B, H", *(str(s)[1:-1] for s in sizes))
    for name, steps, run in [
        ("Per-example gradients, 50 steps", 50, per_example),
        ("One step, with backward", 1, whole),
        ("Two steps, with backward", 2, whole),
        ("One step, forward", 1, inference),
        ("Two steps, forward", 2, inference),
    ]:
        ratios = []
        for batch, width in sizes:
            given = nn.LSTM.init(KEY, width, width), normal(batch, steps, width)
            seconds = in_turns({b: compiled(partial(run, b), *given).run for b in ("xla", "auto")})
            ratios.append(f"{seconds['xla'] / seconds['auto']:.2f}x")
        print_row(name, *ratios)


def cells():
    print_header("Time over the built-in LSTM's at T, B, H", *COLUMNS)
    for name, cell in {
        "The LSTM as a user's cell": nn.Cell(
            lstm_by_a_user, ("sigmoid", "sigmoid", "tanh", "sigmoid")
        ),
        "sLSTM": nn.Cell(slstm, ("tanh", None, None, "sigmoid"), initial=(0, 0, -jnp.inf)),
        "Coupled-gate LSTM (three gates)": nn.Cell(coupled, ("sigmoid", "tanh", "sigmoid")),
    }.items():

        def pair(width, cell=cell):
            layers = nn.Recurrent.init(KEY, cell, width, width), nn.LSTM.init(KEY, width, width)
            return [(outputs, layer) for layer in layers]

        print_ratios(name, pair)


def long_sequence():
    x, programs = normal(8, 65_536, 256), {}
    for remat in (False, True):
        layer, apply = nnlib_layer("lstm", x, remat=remat)
        programs[remat] = compiled(with_backward(apply), layer, x, x)
    seconds = in_turns(
        {remat: each.run for remat, each in programs.items()}, rounds=1, warm_up=False
    )
    print_header("LSTM at 65536, 8, 256", "Seconds", "Scratch MB")
    for remat, each in programs.items():
        print_row(f"`{remat=}`", f"{seconds[remat]:.1f}", f"{each.scratch_bytes / 1e6:.0f}")


if __name__ == "__main__":
    run_chosen(__doc__, settings, costs, cells, against_xla, long_sequence)
