"""Time what the other scripts leave out, beside its best peer: eagerly and under `jit`."""

import os
import tempfile
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from peers import KEY, normal
from timing import compiled, in_turns, print_row, run_chosen

import cells
import nnlib as nn


def tensor(x):
    return torch.from_numpy(np.array(x))


def report(case, ours, peers):
    """nnlib's time, and the time of each of `peers` over it."""
    seconds = in_turns({"nnlib": ours} | peers, rounds=3)
    ours = seconds.pop("nnlib")
    ratios = ", ".join(f"{name} {time / ours:.2f}x" for name, time in seconds.items())
    print_row(case, f"{1e3 * ours:.3g}", ratios)


def in_each_mode(case, ours, plain, arguments, rival=None):
    """`plain` is the same function in `jax.numpy`, and `rival` a call of PyTorch's."""

    def gradient(function):
        def total(*arguments):
            return sum(jnp.sum(y**2) for y in jax.tree.leaves(function(*arguments)))

        floating = [n for n, x in enumerate(arguments) if jax.tree.leaves(x)[0].dtype.kind == "f"]
        return jax.grad(total, floating)

    peers = {"PyTorch": torch.no_grad()(rival)} if rival else {}
    report(f"{case}, eager", partial(ours, *arguments), {"JAX": partial(plain, *arguments)} | peers)
    for mode, wrap in ("`jit`", lambda function: function), ("gradient", gradient):
        ours_run, plain_run = (compiled(wrap(f), *arguments).run for f in (ours, plain))
        report(f"{case}, {mode}", ours_run, {"JAX": plain_run})


def call(layer, *arguments):
    return layer(*arguments)


def linear():
    for shape, outputs in ((4, 24), 40), ((48, 30, 300), 700):
        layer, x = nn.Linear.init(KEY, shape[-1], outputs), normal(*shape)
        rival = partial(torch.nn.Linear(shape[-1], outputs), tensor(x))
        in_each_mode(
            f"`Linear`, {shape}", call, lambda f, x: x @ f.weight + f.bias, (layer, x), rival
        )


def embedding():
    for rows, size, shape in (100, 24, (4, 9)), (50_000, 300, (48, 70)):
        layer, ids = nn.Embedding.init(KEY, rows, size), jax.random.randint(KEY, shape, 0, rows)
        rival = partial(torch.nn.Embedding(rows, size), tensor(ids))
        in_each_mode(f"`Embedding`, {shape}", call, lambda f, i: f.table[i], (layer, ids), rival)


def attention():
    def plain(layer, query, memory, lengths):
        keys, live = memory @ layer.key_weight, jnp.arange(memory.shape[1]) < lengths[:, None, None]
        if layer.kind == "dot":
            scores = query @ keys.mT * query.shape[-1] ** -0.5
        else:
            sums = (query @ layer.query_weight)[:, :, None] + keys[:, None] + layer.bias
            scores = jnp.tanh(sums) @ layer.score_weight
        weights = jax.nn.softmax(scores, where=live)
        return weights @ memory, weights

    def ours(layer, query, memory, lengths):
        return layer(query, memory, lengths=lengths)

    for kind in "additive", "dot":
        for shape in (2, 7, 24), (24, 45, 200):
            layer, x = nn.Attention.init(KEY, shape[2], shape[2], kind=kind), normal(*shape)
            lengths = jnp.arange(shape[0]) % shape[1] + 1
            in_each_mode(f"`Attention`, {kind}, {shape}", ours, plain, (layer, x, x, lengths))


def fused():
    def plain_gru(h, xw, su, b):
        (xr, xz, xn), (sr, sz, sn) = jnp.split(xw + b, 3, -1), jnp.split(su, 3, -1)
        r, z = jax.nn.sigmoid(xr + sr), jax.nn.sigmoid(xz + sz)
        return (1 - z) * jnp.tanh(xn + r * sn) + z * h

    def plain_lstm(c, xw, su, b):
        f, i, g, o = jnp.split(xw + su + b, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return c, jax.nn.sigmoid(o) * jnp.tanh(c)

    def lstm(c, *terms):
        c = cells.lstm_cell(c, *terms)
        return c, cells.lstm_output(c, *terms)

    steps = {"`gru_step`": (3, cells.gru_step, plain_gru), "`lstm_cell`": (4, lstm, plain_lstm)}
    for name, (gates, ours, plain) in steps.items():
        for batch, width in (3, 40), (300, 700):
            xw = normal(batch, gates * width)
            in_each_mode(f"{name}, {batch, width}", ours, plain, (xw[:, :width], xw, -xw, xw[0]))


def pointwise():
    @nn.state_program
    def average(s):
        s.mean = s.mean + 0.1 * (s.sample - s.mean)

    for size in 100, 3_000_000:
        arguments, plain = (normal(size), -normal(size)), lambda a, b: a + 0.1 * (b - a)
        ways = {"A state program": lambda a, b: average(mean=a, sample=b)}
        ways["`elementwise`"] = partial(nn.elementwise, plain)
        for name, ours in ways.items():
            in_each_mode(f"{name}, {size:,}", ours, plain, arguments)


def updating():
    for count, size in (6, 100), (40, 100_000):
        tree = [normal(size) + n for n in range(count)]
        clips = (library.clip_by_global_norm(1.0) for library in (nn.optim, optax))
        ways = {
            "`apply_updates`": [lambda x, f=f: f.apply_updates(x, x) for f in (nn, optax)],
            "`clip_by_global_norm`": [lambda x, f=f: f.update(x, ())[0] for f in clips],
        }
        for name, (ours, plain) in ways.items():
            in_each_mode(f"{name}, {count} of {size:,}", ours, plain, (tree,))


def initialising():
    for width in 40, 700:
        peers = {
            "Equinox": partial(eqx.nn.LSTMCell, width, width, key=KEY),
            "PyTorch": partial(torch.nn.LSTM, width, width),
        }
        report(f"`LSTM.init`, {width}", partial(nn.LSTM.init, KEY, width, width), peers)


def batching():
    rng, pad = np.random.default_rng(0), torch.nn.utils.rnn.pad_sequence
    for count, batch in (500, 8), (100_000, 200):
        examples = [np.arange(n) for n in rng.integers(1, 60, count)]
        tensors, text = list(map(torch.from_numpy, examples[:batch])), np.concatenate(examples)
        make = partial(nn.buckets, examples, batch, key=KEY)
        report(
            f"Making `buckets` of {count:,}", make, {"`sorted`": partial(sorted, examples, key=len)}
        )
        report(
            f"A batch of {batch} from `buckets`",
            partial(make(), 3),
            {"PyTorch": partial(pad, tensors)},
        )
        rows = np.resize(text, (batch, 200))
        peers = {"NumPy": lambda rows=rows: (rows[:, 35:70].copy(), rows[:, 36:71].copy())}
        report(f"A batch of {batch} from `streams`", partial(nn.streams(text, batch, 35), 3), peers)


def save_and_sync(weights, path):
    """`nn.save` returns once the file is on the disk, and `torch.save` alone does not."""
    with path.open("wb") as file:
        torch.save(weights, file)
        file.flush()
        os.fsync(file.fileno())


def storing():
    for width in 40, 1000:
        layer = nn.LSTM.init(KEY, width, width, layers=2)
        module = torch.nn.LSTM(width, width, 2, batch_first=True)
        weights, exported = module.state_dict(), nn.to_onnx(layer)
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder, "nnlib"), Path(folder, "torch")
            peers = {"PyTorch, synced": partial(save_and_sync, weights, theirs)}
            report(f"`save`, 2 layers of {width}", partial(nn.save, ours, layer), peers)
            peers = {"PyTorch": partial(torch.load, theirs)}
            report(f"`load`, 2 layers of {width}", partial(nn.load, ours, layer), peers)
            report(f"`load` with no `like`, 2 layers of {width}", partial(nn.load, ours), peers)
        conversions = {
            "from_torch": partial(nn.from_torch, weights, batch_first=True),
            "to_torch": partial(nn.to_torch, layer),
            "from_onnx": partial(nn.from_onnx, exported),
            "to_onnx": partial(nn.to_onnx, layer),
            "from_keras": partial(nn.from_keras, 2 * list(map(np.array, layer.weights[0][:3]))),
        }
        peers = {"a copy": partial(jax.tree.map, np.array, layer)}
        for name, convert in conversions.items():
            report(f"`{name}`, 2 layers of {width}", convert, peers)


if __name__ == "__main__":
    run_chosen(
        __doc__,
        linear,
        embedding,
        attention,
        fused,
        pointwise,
        updating,
        initialising,
        batching,
        storing,
        header=("Case", "ms", "Time of the others, over nnlib's"),
    )
