"""Time one LSTM or GRU layer beside Flax, Equinox and PyTorch, forward and with backward.

usage: python benchmarks/layers.py [--dtype bfloat16] [--backend xla] [T,B,H ...]
"""

import argparse
import os
from statistics import geometric_mean

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import peers
import torch
from timing import compiled, in_turns, print_header, print_machine, print_row

CPU_SHAPES = """1000,1,32 100,1,128 50,1,512 20,1,1024 200,3,77 50,4,256 100,8,64 20,8,1024
    200,16,128 35,20,650 1000,32,32 100,32,256 61,47,199 100,128,64 20,128,512"""
GPU_SHAPES = """256,16,64 256,32,128 256,64,256 1024,32,256 256,64,512 1024,16,768 128,64,1024
    35,20,650 100,1,256 20,1024,256"""
PEERS = "Flax", "Equinox", "PyTorch"


def measure(kind, x, backward, backend):
    """Seconds a call for each library, and the JAX libraries' compiled programs."""
    layers = {
        "nnlib": peers.nnlib_layer(kind, x, backend),
        "Flax": peers.flax_layer(kind, x),
        "Equinox": peers.equinox_layer(kind, x),
    }
    jax.clear_caches()
    programs = {
        name: compiled(peers.with_backward(apply), parameters, x, x)
        if backward
        else compiled(apply, parameters, x)
        for name, (parameters, apply) in layers.items()
    }
    dtypes = [torch.float32] if x.dtype == jnp.float32 else [torch.bfloat16, torch.float16]
    rivals = {dtype: peers.torch_layer(kind, x, backward, dtype) for dtype in dtypes}
    seconds = in_turns({name: program.run for name, program in programs.items()} | rivals, rounds=3)
    seconds["PyTorch"] = min(seconds.pop(dtype) for dtype in dtypes)
    return seconds, programs


def table(kind, shapes, backward, options):
    print(f"### {kind.upper()}, forward{' and backward' * backward}\n")
    print_header("T, B, H", "ms", *PEERS, "Compile s (Flax)", "Scratch MB (Flax)")
    rows = []
    for steps, batch, width in shapes:
        x = peers.normal(batch, steps, width, dtype=options.dtype)
        seconds, programs = measure(kind, x, backward, options.backend)
        rows.append([seconds[peer] / seconds["nnlib"] for peer in PEERS])
        ours, flax = programs["nnlib"], programs["Flax"]
        print_row(
            f"{steps}, {batch}, {width}",
            f"{1e3 * seconds['nnlib']:.2f}",
            *(f"{ratio:.2f}x" for ratio in rows[-1]),
            f"{ours.compile_seconds:.2f} ({flax.compile_seconds:.2f})",
            f"{ours.scratch_bytes / 1e6:.1f} ({flax.scratch_bytes / 1e6:.1f})",
        )
    means = (f"{geometric_mean(column):.2f}x" for column in zip(*rows, strict=True))
    print_row("Geometric mean", "", *means, "", "")
    faster = [min(row[:2]) for row in rows]
    print(
        f"\nAgainst the faster of Flax and Equinox: {geometric_mean(faster):.2f}x, "
        f"and at least {min(faster):.2f}x.\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="T,B,H")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    default = CPU_SHAPES if jax.default_backend() == "cpu" else GPU_SHAPES
    shapes = [tuple(map(int, shape.split(","))) for shape in options.shapes or default.split()]
    print_machine()
    for backward in (True, False):
        for kind in ("lstm", "gru"):
            table(kind, shapes, backward, options)


if __name__ == "__main__":
    main()
