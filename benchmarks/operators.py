"""Every operator, small and large, forward and backward, beside plain JAX and PyTorch.

    python benchmarks/operators.py [operator ...] [--check]

Times are microseconds a call, in float32. "backward" computes the value and every gradient.
Ratios are nnlib's time over the peer's, so below 1 nnlib is faster.
"""

import argparse
import statistics
from functools import partial

import jax
import numpy as np
from operator_cases import CASES, torch
from timing import compiled, in_turns, print_header, print_machine, print_row

import nnlib as nn

SIZES = {
    "small": {"b": 8, "n": 32, "m": 16, "k": 4, "h": 8, "w": 3},
    "large": {"b": 512, "n": 2048, "m": 256, "k": 16, "h": 64, "w": 3},
}
# Vocabulary-sized scores, and rows 16 times as long as "large" in an array of the same size,
# where quadratic work would take 16 times as long.
EXTRA_SIZES = {
    "pickneglogsoftmax": {"b": 2000, "n": 32_000},
    "sparsemax": {"b": 256, "n": 32_000},
    "kmax_pooling": {"b": 32, "n": 32_768},
    "constrained_softmax": {"b": 32, "n": 32_768},
}


def make_argument(word, sizes, rng):
    if word == "key":
        return jax.random.key(0)
    axes, _, kind = word.partition(":")
    shape = [sizes[axis] for axis in axes]
    if kind in sizes or kind == "count":
        return jax.device_put(rng.integers(sizes.get(kind, 10), size=shape, dtype=np.int32))
    if kind in ("unit", "bound"):
        x = rng.uniform(0.05, 0.95, shape) * (4 / shape[-1] if kind == "bound" else 1)
    else:
        x = rng.standard_normal(shape, np.float32)
    if kind == "definite":
        x = x @ x.T / len(x) + np.eye(len(x))
    return jax.device_put(x.astype(np.float32))


def with_gradients(function):
    def backward(cotangent, *args):
        value, pullback = jax.vjp(function, *args)
        pairs = zip(args, pullback(cotangent), strict=True)
        return value, [gradient for x, gradient in pairs if x.dtype == np.float32]

    return backward


def torch_runs(function, args, cotangent):
    """PyTorch's eager forward and backward calls. A view is copied, as JAX's result is."""
    arrays = [np.array(x) for x in args if x.dtype in (np.float32, np.int32)]
    tensors = [torch.tensor(x if x.dtype == np.float32 else x.astype(np.int64)) for x in arrays]
    tracked = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    leaves, cotangent = [x for x in tracked if x.requires_grad], torch.tensor(np.array(cotangent))

    def backward():
        value = function(*tracked).contiguous()
        if value.requires_grad:
            gradients = torch.autograd.grad(value, leaves, cotangent, allow_unused=True)
            return [each.contiguous() for each in gradients if each is not None]

    return {"forward": lambda: function(*tensors).contiguous(), "backward": backward}


def contenders(name, sizes):
    """For each pass: what to time, by label, and the scratch bytes of what is compiled."""
    case, rng = CASES[name], np.random.default_rng(0)
    ours = case.ours or getattr(nn, name)
    args = [make_argument(word, sizes, rng) for word in case.arguments.split()]
    cotangent = ours(*args)
    peer = torch_runs(case.torch, args, cotangent) if torch and case.torch else None
    for direction in ("forward", "backward"):
        built = {
            label: compiled(function, *args)
            if direction == "forward"
            else compiled(with_gradients(function), cotangent, *args)
            for label, function in (("nnlib", ours), ("JAX", case.plain))
        }
        runs = {label: each.run for label, each in built.items()}
        if peer:
            runs["PyTorch"] = peer[direction]
        if direction == "forward":
            runs["eager"] = partial(ours, *args)
        yield direction, runs, [each.scratch_bytes for each in built.values()]


def check(name):
    """The peers must compute what nnlib does, random draws aside."""
    for direction, runs, _ in contenders(name, SIZES["small"]):
        results = {label: jax.tree.leaves(run()) for label, run in runs.items()}
        for label in results.keys() - ({"PyTorch"} if direction == "backward" else set()):
            if "key" not in CASES[name].arguments:
                for got, wanted in zip(results[label], results["nnlib"], strict=True):
                    np.testing.assert_allclose(got, wanted, 1e-3, 1e-4, err_msg=f"{name}, {label}")


def measure(name, ratios):
    extra = [EXTRA_SIZES[name]] if name in EXTRA_SIZES else []
    for size, sizes in (SIZES | {f"{each['b']} x {each['n']}": each for each in extra}).items():
        for direction, runs, scratch in contenders(name, sizes):
            seconds = in_turns(runs, rounds=5, turn_seconds=0.01)
            against = {peer: seconds["nnlib"] / seconds[peer] for peer in ratios if peer in runs}
            for peer, ratio in against.items():
                ratios[peer][f"{name} {size} {direction}"] = ratio
            labels = ("nnlib", "eager", "JAX", "PyTorch")
            times = [f"{seconds[label] * 1e6:,.1f}" if label in runs else "" for label in labels]
            shown = [f"{against[peer]:.2f}" if peer in against else "" for peer in ratios]
            memory = " / ".join(f"{count / 1e6:.2f}" for count in scratch)
            print_row(name, size, direction, *times, *shown, memory)
    jax.clear_caches()


def summarise(ratios):
    print()
    print_header("nnlib over", "rows", "geometric mean", "rows above 1.2", "worst")
    for peer, rows in ratios.items():
        if rows:
            worst = sorted(rows, key=rows.get, reverse=True)[:8]
            mean = f"{statistics.geometric_mean(rows.values()):.2f}"
            above = sum(ratio > 1.2 for ratio in rows.values())
            print_row(peer, len(rows), mean, above, ", ".join(f"{r} {rows[r]:.2f}" for r in worst))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", help="names of operators (default: all)")
    parser.add_argument("--check", action="store_true", help="compare results and time nothing")
    options = parser.parse_args()
    names = options.operators or nn.ops.__all__
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no such operator: {', '.join(unknown)}")
    if options.check:
        for name in names:
            check(name)
        print(f"{len(names)} operators agree with their peers")
        return
    print_machine()
    times = ("nnlib µs", "nnlib eager µs", "JAX µs", "PyTorch µs")
    scratch = "scratch MB, nnlib / JAX"
    print_header("operator", "size", "pass", *times, "over JAX", "over PyTorch", scratch)
    ratios = {"JAX": {}, "PyTorch": {}}
    for name in names:
        measure(name, ratios)
    summarise(ratios)


if __name__ == "__main__":
    main()
