"""What `xla` compiles to for an H100: its launches, its scratch and its products' dtypes."""

import re

import jax
import pytest
from gpu_compiler import compile_for, loop_launches
from recurrent_oracle import make

pytestmark = pytest.mark.gpu_compile

STEPS = 256


def compiled(layer, dtype, batch):
    def with_gradients(layer, x, mask, reset, cotangent):
        outputs, pull = jax.vjp(
            lambda layer, x: layer(x, mask=mask, reset=reset, backend="xla")[0], layer, x
        )
        return outputs, pull(cotangent)

    x, cotangent = (
        jax.ShapeDtypeStruct((batch, STEPS, size), dtype)
        for size in (layer.input_size, layer.output_size)
    )
    flags = jax.ShapeDtypeStruct((batch, STEPS), bool)
    return compile_for("H100", with_gradients, layer, x, flags, flags, cotangent).executable


@pytest.mark.parametrize(
    ("kind", "dtype", "batch", "width", "bytes_a_unit"),
    [("lstm", "bfloat16", 16, 64, 38.6), ("gru", "float32", 64, 256, 48.2)],
)
def test_a_step_launches_at_most_five_kernels(kind, dtype, batch, width, bytes_a_unit):
    executable = compiled(make(kind, width, width), dtype, batch)
    assert 4 <= loop_launches(executable) / STEPS <= 5
    assert executable.memory_analysis().temp_size_in_bytes <= bytes_a_unit * STEPS * batch * width
    assert product_dtypes(executable) == {{"bfloat16": "bf16", "float32": "f32"}[dtype]}


def product_dtypes(executable):
    """Of the operands. Half-precision ones go to tensor cores."""
    text = executable.as_text()
    dtypes = dict(re.findall(r"(%[\w.\-]+) = (\w+)\[", text))
    products = re.findall(r" (?:dot|custom-call)\((%[\w.\-]+), (%[\w.\-]+)", text)
    return {dtypes[operand] for operands in products for operand in operands}


def test_both_directions_share_their_launches():
    executable = compiled(make("gru", 128, 128, bidirectional=True), "bfloat16", 32)
    assert 4 <= loop_launches(executable) / STEPS <= 5
    assert executable.memory_analysis().temp_size_in_bytes <= 82.6 * STEPS * 32 * 128
