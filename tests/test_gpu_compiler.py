"""The figures that are read from a program compiled for a GPU."""

import jax
import jax.numpy as jnp
import pytest
from gpu_compiler import compile_for, loop_launches

pytestmark = pytest.mark.gpu_compile


def test_launches_count_every_trip_of_nested_loops():
    def nested(x):
        def inner(_, x):
            return jax.lax.fori_loop(0, 7, lambda _, x: jnp.sin(x), x)

        return jax.lax.fori_loop(0, 5, inner, x)

    program = compile_for("H100", nested, jax.ShapeDtypeStruct((1024,), jnp.float32))
    # A trip launches its work and its counter's increment, and may copy a constant.
    assert 5 * 7 <= loop_launches(program.executable) <= 5 * (2 * 7 + 3)
    assert not program.kernels
