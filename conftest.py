"""Settings shared by the tests and the doctests."""

import gc
import os
from importlib.metadata import version
from importlib.util import find_spec

# Compiling is nearly all of the suite's work, so make it cheap. Set to 0 to test optimised code.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1" and version("jaxlib").startswith("0.10."):
    # XLA's older code generator takes half as long. Later versions lack the flag, and abort on it.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The size of XLA's pool. Pallas's interpreter blocks a thread for each warpgroup, and one more.
os.environ.setdefault("NPROC", str(max(os.cpu_count() or 1, 8)))
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ["NNLIB_CACHE"] = os.devnull  # What `nnlib.check` found here must not steer the tests.

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib

# Tracing makes millions of lasting objects, which the collector would search again and again.
gc.set_threshold(100_000)

# llvmlite is installed only where the CPU kernel runs.
collect_ignore = (
    [] if find_spec("llvmlite") else ["cells/backends/native", "tests/cells/backends/native"]
)

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=12, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, nn=nnlib)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_kernel") and (collect_ignore or jax.default_backend() != "cpu"):
        pytest.skip("the CPU kernel needs llvmlite, and a CPU as the default device")
