import jax
import pytest

pytest.importorskip("llvmlite", reason="the CPU kernel needs Linux on x86-64")


@pytest.fixture(autouse=True)
def on_a_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("the CPU kernel runs when the default device is a CPU")
