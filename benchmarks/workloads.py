"""Time the ways that people use a recurrent layer besides training on a full batch."""

import itertools
import os
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import torch
from layers import CPU_SHAPES, measure
from peers import KEY, normal, with_backward
from settings import plain_scan
from timing import compiled, in_turns, print_row, run_chosen

import nnlib as nn


def report(case, seconds):
    """The first entry's time, and how many times as long each other entry takes."""
    (_, ours), *others = seconds.items()
    print_row(case, f"{1e3 * ours:.4g}", ", ".join(f"{k} {t / ours:.2f}x" for k, t in others))


def outputs(layer, x, **arguments):
    return layer(x, **arguments)[0]


def padding():
    def padded(layer, x, lengths):
        return with_backward(partial(outputs, lengths=lengths))(layer, x, x)

    for steps, batch, width in (100, 64, 256), (60, 32, 128):
        layer, x = nn.LSTM.init(KEY, width, width), normal(batch, steps, width)
        lengths = np.random.default_rng(0).permutation(np.linspace(1, steps, batch).astype(int))
        rival = torch.nn.LSTM(width, width)
        tensor = torch.randn(x.shape, requires_grad=True)

        def packed(rival=rival, tensor=tensor, lengths=lengths):
            rnn = torch.nn.utils.rnn
            y, _ = rival(rnn.pack_padded_sequence(tensor, lengths, True, enforce_sorted=False))
            y, _ = rnn.pad_packed_sequence(y, batch_first=True)
            torch.autograd.grad(y, [tensor, *rival.parameters()], tensor.detach())

        contenders = {
            "nnlib": compiled(padded, layer, x, jnp.asarray(lengths)).run,
            "a full batch": compiled(with_backward(outputs), layer, x, x).run,
            "full lengths": compiled(padded, layer, x, jnp.full(batch, steps)).run,
            "PyTorch packed": packed,
        }
        report(f"Half padding at {steps}, {batch}, {width}, with backward", in_turns(contenders))


def streaming():
    layer, x = nn.LSTM.init(KEY, 128, 128), normal(1, 128)
    state, rival, tensor = layer.initial_state(1), torch.nn.LSTMCell(128, 128), torch.randn(1, 128)
    session = onnxruntime.InferenceSession(nn.to_onnx(layer, state=True).SerializeToString())
    feed = {each.name: np.zeros((1, 1, 128), np.float32) for each in session.get_inputs()}
    contenders = {
        "nnlib": lambda: layer.step(x, state),
        "under `jit`": compiled(nn.LSTM.step, layer, x, state).run,
        "PyTorch": torch.no_grad()(lambda: rival(tensor, (tensor, tensor))),
        "onnxruntime": lambda: session.run(None, feed),
    }
    last = {"onnxruntime": contenders.pop("onnxruntime")}  # Its threads spin long after a call.
    seconds = in_turns(contenders) | in_turns(last)
    report("One eager `step` at batch 1, H = 128", seconds)


def inference():
    for kind in "lstm", "gru":
        for batch, width in itertools.product((1, 64), (48, 160, 384)):
            seconds, _ = measure(kind, normal(batch, 80, width), backward=False, backend="auto")
            report(f"{kind.upper()} inference at 80, {batch}, {width}", seconds)


def against_plain_scan(case, wrap, *arguments):
    runs = {"nnlib": outputs, "plain scan": plain_scan}
    report(case, in_turns({k: compiled(wrap(f), *arguments).run for k, f in runs.items()}))


def episodes():
    def wrap(apply):
        return jax.vmap(lambda f, x, reset: with_backward(partial(apply, reset=reset))(f, x, x))

    layers = jax.vmap(lambda key: nn.LSTM.init(key, 64, 64))(jax.random.split(KEY, 8))
    x, reset = normal(8, 256, 32, 64), normal(8, 256, 32) > 1.6
    case = "Resets, 8 seeds of 32, 256, 64, with backward"
    against_plain_scan(case, wrap, layers, x, reset)


def thin():
    layer = nn.LSTM.init(KEY, 32, 32)
    for steps in 10_000, 100_000:
        x = normal(1, steps, 32)
        against_plain_scan(f"{steps}, 1, 32, forward", lambda apply: apply, layer, x)
        against_plain_scan(f"{steps}, 1, 32, with backward", with_backward, layer, x, x)
        programs = compiled(outputs, layer, x), compiled(with_backward(outputs), layer, x, x)
        scratch = " and ".join(f"{each.scratch_bytes / 1e6:.2f}" for each in programs)
        print_row(f"{steps}, 1, 32, scratch", "", f"{scratch} MB, forward and with backward")


def eager():
    for steps, batch, width in (20, 4, 32), (100, 16, 128):
        layer, x = nn.LSTM.init(KEY, width, width), normal(batch, steps, width)
        contenders = {
            "eager": partial(layer, x),
            "under `jit`": compiled(nn.LSTM.__call__, layer, x).run,
        }
        report(f"An eager call at {steps}, {batch}, {width}", in_turns(contenders))


def compile_seconds(name, layers, bidirectional):
    def direction():
        return linen.RNN(linen.OptimizedLSTMCell(128))

    def layer():
        return linen.Bidirectional(direction(), direction()) if bidirectional else direction()

    x = normal(16, 50, 128)
    if name == "nnlib":
        model = nn.LSTM.init(KEY, 128, 128, layers=layers, bidirectional=bidirectional)
        apply = outputs
    else:
        rival = linen.Sequential([layer() for _ in range(layers)])
        apply, model = rival.apply, rival.init(KEY, x)
    gradient = jax.grad(lambda model, x: jnp.sum(apply(model, x) ** 2))
    return compiled(gradient, model, x).compile_seconds


def compiling():
    """Each time in a new process, because nnlib keeps its CPU kernels once they are compiled."""
    for case, *settings in ("one layer", 1, False), ("4 bidirectional layers", 4, True):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            seconds = {
                name: statistics.median(
                    pool.submit(compile_seconds, name, *settings).result() for _ in range(3)
                )
                for name in ("nnlib", "Flax")
            }
        report(f"Compiling a process's first gradient, {case}", seconds)


def busy_cores():
    """Beside twice as many spinning processes as cores, for every shape of `make bench`."""
    pairs, ratios = {}, {}
    for shape in CPU_SHAPES.split():
        steps, batch, width = map(int, shape.split(","))
        given = (
            with_backward(outputs),
            nn.LSTM.init(KEY, width, width),
            *2 * [normal(batch, steps, width)],
        )
        pairs[shape] = {}
        for cores in os.cpu_count(), 1:
            jax.clear_caches()
            with mock.patch.dict(os.environ, LOKY_MAX_CPU_COUNT=str(cores)):
                program = jax.jit(given[0]).lower(*given[1:]).compile()
            pairs[shape][cores == 1] = partial(program, *given[1:])
    spin = [sys.executable, "-c", "while True: pass"]
    busy = [subprocess.Popen(spin) for _ in range(2 * os.cpu_count())]
    try:
        for shape, pair in pairs.items():
            # Means, since a median would hide the calls that lose their core.
            seconds = in_turns(pair, turn_seconds=0.2, average=statistics.mean)
            ratios[shape] = seconds[False] / seconds[True]
    finally:
        for process in busy:
            process.kill()
    worst, mean = max(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    summary = f"{mean:.2f} of one thread's time; at most {ratios[worst]:.2f}, at {worst}"
    print_row("On busy cores, with backward", "", summary)


def importing():
    script = "import time, jax; t = time.time(); import nnlib; print(time.time() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    report("`import nnlib` after `import jax`", {"nnlib": statistics.median(times)})


if __name__ == "__main__":
    run_chosen(
        __doc__,
        padding,
        streaming,
        inference,
        episodes,
        thin,
        eager,
        compiling,
        busy_cores,
        importing,
        header=("Case (an LSTM unless named; T, B, H)", "ms", "Time of the others, over nnlib's"),
    )
