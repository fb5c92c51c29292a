"""Time inference at batch 1 beside onnxruntime, and what narrower numbers gain."""

import logging
import tempfile
from pathlib import Path
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from peers import KEY, nnlib_layer, normal, torch_layer, with_backward
from timing import compiled, in_turns, print_header, print_row, run_chosen

import nnlib as nn

WIDTHS, STEPS = (64, 160, 300, 512), (1, 10, 100)


def sessions(layer):
    """onnxruntime's, in float32 and in int8."""
    logging.disable(logging.WARNING)
    model = nn.to_onnx(layer)
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(nn.to_onnx(layer), path := Path(folder, "int8.onnx"), per_channel=True)
        models = model.SerializeToString(), path.read_bytes()
    return dict(zip(("float32", "int8"), models, strict=True))


def batch_of_one():
    print_header("LSTM at batch 1: µs (speed-up over onnxruntime)", *(f"{t} steps" for t in STEPS))
    for numbers in "float32", "int8":
        ratios = []
        for width in WIDTHS:
            layer, row = nn.LSTM.init(KEY, width, width, time_major=True), []
            model = sessions(layer)[numbers]
            layer = nn.quantize(layer) if numbers == "int8" else layer
            for steps in STEPS:
                x = normal(steps, 1, width)
                ours = in_turns({"nnlib": compiled(nn.LSTM.__call__, layer, x).run})["nnlib"]
                # Its threads spin long after a call, so it does not take turns.
                session = onnxruntime.InferenceSession(model)
                feed = {session.get_inputs()[0].name: np.asarray(x)}
                theirs = in_turns({"rival": lambda s=session, f=feed: s.run(None, f) and None})
                del session
                ratios.append(theirs["rival"] / ours)
                row.append(f"{1e6 * ours:.0f} ({ratios[-1]:.2f}x)")
            print_row(f"{numbers}, H = {width}", *row)
        print_row(f"{numbers}, geometric mean", f"{geometric_mean(ratios):.2f}x", "", "")


def half_precision():
    columns = "ms", "Speed-up over float32", "Over PyTorch's bfloat16"
    print_header("LSTM in bfloat16, with backward, at T, B, H", *columns)
    for steps, batch, width in (
        (100, 16, 128),
        (60, 32, 256),
        (40, 64, 512),
        (35, 20, 650),
        (20, 48, 900),
    ):
        contenders = {}
        for dtype in jnp.float32, jnp.bfloat16:
            x = normal(batch, steps, width, dtype=dtype)
            layer, apply = nnlib_layer("lstm", x)
            contenders[dtype] = compiled(with_backward(apply), layer, x, x).run
        contenders["PyTorch"] = torch_layer("lstm", x, True, torch.bfloat16)
        full, half, rival = in_turns(contenders, rounds=3).values()
        print_row(
            f"{steps}, {batch}, {width}",
            f"{1e3 * half:.1f}",
            f"{full / half:.2f}x",
            f"{rival / half:.2f}x",
        )


def output_layer():
    def apart(head, h, labels):
        return nn.pickneglogsoftmax(head(h), labels).mean()

    columns = "ms", "Speed-up over `Linear` and `pickneglogsoftmax`", "Scratch MB (theirs)"
    print_header("`linear_cross_entropy` with backward, at rows, H, words", *columns)
    for rows, width, words in (
        (64, 128, 2000),
        (400, 200, 10_000),
        (700, 650, 10_000),
        (2048, 256, 16_000),
    ):
        given = nn.Linear.init(KEY, width, words), normal(rows, width), jnp.arange(rows)
        ours, theirs = (
            compiled(jax.value_and_grad(f, (0, 1)), *given)
            for f in (nn.linear_cross_entropy, apart)
        )
        fused, plain = in_turns({"fused": ours.run, "apart": theirs.run}).values()
        scratch = f"{ours.scratch_bytes / 1e6:.0f} ({theirs.scratch_bytes / 1e6:.0f})"
        print_row(
            f"{rows}, {width}, {words}", f"{1e3 * fused:.1f}", f"{plain / fused:.2f}x", scratch
        )


if __name__ == "__main__":
    run_chosen(__doc__, batch_of_one, half_precision, output_layer)
