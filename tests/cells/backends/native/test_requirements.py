"""Where the kernel cannot be trusted, "auto" takes xla and says why. Its limits are here too."""

import builtins
import io
import mmap
import os
import shutil
import subprocess
import sys

import jax
import llvmlite
import pytest
from child_process import run_python
from random_jobs import cpu_kernels, random_job
from recurrent_oracle import assert_close, make, normal

import nnlib as nn
from cells.backends import native
from cells.backends.job import Target
from cells.backends.native import custom_call, ffi_layout, requirements, system
from cells.backends.timeline import Timeline

pytestmark = pytest.mark.cpu_kernel


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_offsets_are_those_that_a_compiler_finds_in_jaxlibs_header():
    claims = [
        f"_Static_assert(offsetof(struct XLA_FFI_{structure}, {'XLA_FFI_' * (structure == 'Api')}"
        f'{field}) == {round(8 * words)}, "{structure}.{field}");'
        for structure, fields in ffi_layout.OFFSETS.items()
        for field, words in fields.items()
    ]
    source = "\n".join([f'#include "{ffi_layout.header()}"', *claims])
    command = ["cc", "-fsyntax-only", "-x", "c", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert ffi_layout.mismatch() is None


def with_a_new_field(patch, folder):
    source = ffi_layout.header().read_text().replace("  void* data;", "  int64_t new; void* data;")
    (folder / "c_api.h").write_text(source)
    patch.setattr(ffi_layout, "header", lambda: folder / "c_api.h")


def refuse_execution():
    raise OSError(1, "cannot allocate executable memory")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_a_new_field, "FFI layout of Buffer.data"),
        (lambda patch, folder: patch.setattr(ffi_layout, "header", lambda: folder / "no"), "FFI"),
        (lambda patch, _: patch.setattr(llvmlite, "__version__", "0.44.0"), "0.45 or later"),
        (lambda patch, _: patch.setitem(sys.modules, "llvmlite.binding", None), "did not load"),
        (lambda patch, _: patch.setattr(system, "C_FUNCTIONS", ["absent"]), "C library's"),
        (
            lambda p, _: p.setattr("llvmlite.binding.check_jit_execution", refuse_execution),
            "execute",
        ),
        (lambda patch, _: patch.setattr(custom_call, "MOST_CELLS", 0), "different cells"),
    ],
    ids=["layout", "header", "old llvmlite", "no llvmlite", "system call", "memory", "too many"],
)
def test_a_missing_requirement_means_xla_with_the_reason(change, reason, monkeypatch, tmp_path):
    cell = nn.Cell(lambda memory, gate: (gate * memory + 0.375, memory), ("sigmoid",))
    layer, x = nn.Recurrent(weights=make("rnn").weights, cell=cell), normal(2, 5, 3)
    change(monkeypatch, tmp_path)
    monkeypatch.setattr(requirements, "unmet", requirements.unmet.__wrapped__)
    choice = layer.backend_for(x)
    assert choice.name == "xla" and reason in choice.reason
    assert not cpu_kernels(jax.jit(lambda x: layer(x)).lower(x))
    assert_close(layer(x), layer(x, backend="reference"))
    with pytest.raises(ValueError, match=reason):
        layer(x, backend="native")


def test_the_kernel_does_without_huge_pages(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE")
    cell = nn.Cell(lambda memory, gate: (gate * memory + 0.625, memory), ("sigmoid",))
    layer, x = nn.Recurrent(weights=make("rnn").weights, cell=cell), normal(2, 5, 3)
    assert_close(layer(x, backend="native"), layer(x, backend="reference"))


@pytest.mark.parametrize(("quota", "threads"), [("max", 16), ("300000", 3), ("50000", 1)])
def test_a_containers_cpu_quota_limits_the_threads(quota, threads, monkeypatch):
    job = jax.eval_shape(lambda: random_job(make("lstm", 64, 64), Timeline(), 100, 64))
    native.tune(job, Target("cpu"))  # Imports what it needs while files are still real.
    path, real_open, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists

    def open_quota(name, *rest, **named):
        return io.StringIO(f"{quota} 100000\n") if name == path else real_open(name, *rest, **named)

    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(os.path, "exists", lambda name: name == path or exists(name))
    monkeypatch.setattr(builtins, "open", open_quota)
    assert native.tune(job, Target("cpu")).threads == threads


@pytest.mark.slow
def test_a_cell_keeps_little_memory_besides_its_machine_code():
    script = """
import gc, jax, numpy as np, nnlib as nn
x, weights = np.ones((2, 5, 3), "f"), nn.RNN.init(jax.random.key(0), 3, 4).weights
def megabytes_after(constants):
    for c in constants:
        cell = nn.Cell(lambda memory, gate: (memory * c + gate, gate), ("tanh",))
        gradient = jax.jit(jax.grad(lambda f: f(x, backend="native")[0].sum()))
        gradient(nn.Recurrent(weights=weights, cell=cell))
        jax.clear_caches()
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) / 256
before = megabytes_after(range(4))
print((megabytes_after(range(4, 14)) - before) / 10)
"""
    assert float(run_python("-c", script)) < 1
