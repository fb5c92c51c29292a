"""Optimizer steps with donated state: sparse Adam on a large table, and dense ones against optax.

python benchmarks/optimizers.py [--rows 1000000] [--elements 10000000] [--arrays 200]

The run at ten times the rows holds three 64-column float32 tables: 7.7 GB by default.
"""

import argparse
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import Compiled, in_turns, print_header, print_machine, print_row

import nnlib as nn

WIDTH, IDS, RATE = 64, 1000, 1e-3
DENSE = {"sgd": {"momentum": 0.9}, "adagrad": {}, "rmsprop": {}, "adam": {}, "adamw": {}}


def compiled_step(library, optimizer, params, gradient_of, data) -> Compiled:
    """Steps that feed on their own donated results, as a training loop's do."""

    def step(carry, data):
        params, state = carry
        updates, state = optimizer.update(gradient_of(params, data), state, params)
        return library.apply_updates(params, updates), state

    carry = params, optimizer.init(params)
    start = time.perf_counter()
    executable = jax.jit(step, donate_argnums=0).lower(carry, data).compile()
    seconds = time.perf_counter() - start

    def run():
        nonlocal carry
        carry = executable(carry, data)
        return jax.tree.leaves(carry[0])[-1]

    return Compiled(run, seconds, executable.memory_analysis().temp_size_in_bytes)


def ids_and_targets(rows):
    rng = np.random.default_rng(0)
    return rng.integers(rows, size=IDS), rng.standard_normal((IDS, WIDTH), np.float32)


def jax_adam(rows, sparse):
    def gradient_of(embed, data):
        return nn.value_and_grad(lambda embed: ((embed(data[0]) - data[1]) ** 2).sum())(embed)[1]

    library = nn.optim if sparse else optax
    embed = nn.Embedding(table=jnp.ones((rows, WIDTH)), sparse=sparse)
    return compiled_step(
        library, library.adam(RATE), embed, gradient_of, jax.device_put(ids_and_targets(rows))
    )


def torch_adam(rows):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    ids, targets = (torch.as_tensor(array, device=device) for array in ids_and_targets(rows))
    table = torch.ones(rows, WIDTH, device=device)
    embed = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(embed.parameters(), RATE)

    def run():
        optimizer.zero_grad()
        ((embed(ids) - targets) ** 2).sum().backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def report_sparse(rows):
    print(f"Lookup, gradient and Adam step for {IDS:,} ids in a table of {WIDTH} columns\n")
    print_header("Optimizer", "Rows", "ms", "Over nnlib's", "Scratch MB")
    ours = jax_adam(rows, sparse=True)

    def compare(name, rows, run, scratch_bytes=None):
        seconds = in_turns({"ours": ours.run, "other": run})
        ratio = seconds["other"] / seconds["ours"]
        scratch = "" if scratch_bytes is None else f"{scratch_bytes / 1e6:.2f}"
        milliseconds = f"{seconds['other'] * 1e3:.3f}"
        print_row(name, f"{rows:,}", milliseconds, f"{ratio:.2f}x", scratch)

    def compare_jax(name, rows, step):
        compare(name, rows, step.run, step.scratch_bytes)

    # One rival at a time is in memory.
    compare_jax("nn.optim.adam", rows, ours)
    compare_jax("optax.adam, dense", rows, jax_adam(rows, sparse=False))
    if importlib.util.find_spec("torch"):
        compare("torch.optim.SparseAdam", rows, torch_adam(rows))
    compare_jax("nn.optim.adam", 10 * rows, jax_adam(10 * rows, sparse=True))


def report_dense(elements, arrays):
    print("\nDense float32 steps\n")
    print_header("Optimizer", "Arrays", "ms", "optax ms", "Ratio", "Compile s", "optax compile s")
    rng = np.random.default_rng(0)
    for sizes in [elements], [256 * (1 + i % 8) for i in range(arrays)]:
        gradients = [jnp.asarray(rng.standard_normal(size, np.float32)) for size in sizes]
        for name, settings in DENSE.items():
            ours, theirs = (
                compiled_step(
                    library,
                    getattr(library, name)(RATE, **settings),
                    [jnp.ones(size) for size in sizes],
                    lambda _, gradients: gradients,
                    gradients,
                )
                for library in (nn.optim, optax)
            )
            seconds = in_turns({"ours": ours.run, "optax": theirs.run})
            print_row(
                name,
                f"{len(sizes)}, with {sum(sizes):,} numbers",
                *(f"{value * 1e3:.3f}" for value in seconds.values()),
                f"{seconds['ours'] / seconds['optax']:.2f}x",
                *(f"{step.compile_seconds:.2f}" for step in (ours, theirs)),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--elements", type=int, default=10_000_000)
    parser.add_argument("--arrays", type=int, default=200)
    arguments = parser.parse_args()
    print_machine()
    report_sparse(arguments.rows)
    report_dense(arguments.elements, arguments.arrays)
