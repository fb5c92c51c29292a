"""When each GPU kernel is used, and that it lowers for CUDA under JAX's transformations."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from child_process import run_python
from gpu_cases import new_enough
from random_jobs import random_job
from recurrent_oracle import make, normal

import nnlib as nn
from cells.backends import ampere, hopper
from cells.backends.choice import BACKENDS
from cells.backends.job import Target
from cells.backends.timeline import Timeline

for_each_kernel = pytest.mark.parametrize("backend", ["ampere", "hopper"])
X = normal(2, 5, 3, dtype=jnp.bfloat16)


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def gradient(backend, layer=None):
    layer = layer or make("gru", 3, 128)
    return jax.grad(lambda x: layer(x, backend=backend)[1].sum())


def half_job(kind="lstm", **options):
    job = random_job(make(kind, **options), Timeline())
    return replace(job, x=job.x.astype(jnp.bfloat16), h_scale=None)


@new_enough
@for_each_kernel
def test_vmap_hessian_and_64_bit_integers_lower(backend):
    first = gradient(backend, make("gru"))
    with jax.enable_x64():
        assert "@mosaic_gpu" in for_cuda(jax.vmap(lambda x: (first(x), jax.jacfwd(first)(x))), X)


@new_enough
def test_vmap_over_weights_is_more_blocks_of_one_launch():
    def loss(layer):
        return layer(X, backend="ampere")[1].h.sum()

    members = jax.tree.map(lambda w: jnp.broadcast_to(w, (2, 3, *w.shape)), make("lstm"))
    text = for_cuda(jax.vmap(jax.vmap(jax.grad(loss))), members)
    assert text.count("@mosaic_gpu") == 2 and "stablehlo.while" not in text


def check_lowering_on_two_devices():
    """A kernel that took a mapped axis for its own grid's would read the device's number."""
    x = normal(2, 32, 3, 3, dtype=jnp.bfloat16)
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    sharded = partial(jax.shard_map, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    for function in map(gradient, ["ampere", "hopper"]):
        for text in for_cuda(sharded(function), x[0]), for_cuda(jax.pmap(function, "batch"), x):
            assert text.count("@mosaic_gpu") == 2
            assert not re.search(
                "partition_id|replica_id|nvshmem|uses_xla_collective_metadata = true", text
            )


@new_enough
def test_the_kernels_lower_under_shard_map_and_pmap():
    script = f"import runpy; runpy.run_path({__file__!r})['check_lowering_on_two_devices']()"
    run_python("-c", script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


@for_each_kernel
@pytest.mark.parametrize("platforms", [("cuda",), ("cpu", "cuda")])
def test_an_export_holds_no_kernel_for_one_model_of_gpu(backend, platforms):
    exported = jax.export.export(jax.jit(gradient(backend, make("gru"))), platforms=platforms)(X)
    assert "dot_general" in exported.mlir_module() and "custom_call" not in exported.mlir_module()


@new_enough
def test_every_device_must_be_of_the_kernels_generation():
    def reasons(*capabilities):
        devices = [SimpleNamespace(compute_capability=c, device_kind=c) for c in capabilities]
        target = Target("cuda", tuple(devices))
        found = (kernel.unsupported_reason(half_job(), target) for kernel in (ampere, hopper))
        return [reason and reason.split(", not ")[1] for reason in found]

    assert reasons("9.0", "9.0") == [None, None]
    assert reasons("9.0", "8.0") == [None, "8.0"]
    assert reasons("12.0") == [None, "12.0"]
    assert reasons("9.0", "7.5") == ["7.5", "7.5"]


@for_each_kernel
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_asking_for_a_kernel_elsewhere_is_an_error_with_the_reason(backend):
    with pytest.raises(ValueError, match=r"GPU, but this is compiled for cpu|needs JAX 0\.11\.2"):
        make("lstm")(X, backend=backend)


@pytest.mark.parametrize(
    ("backend", "options", "reason"),
    [
        ("ampere", {"hidden_size": 129}, "at most 128, not 129"),
        ("ampere", {"layer_norm": True}, "has no layer_norm"),
        ("ampere", {"projection": 2}, "has no projection"),
        ("ampere", {"kind": "gru", "reset_after": False}, "has no reset_after=False"),
        ("ampere", {"kind": "decaying"}, "has no recurrent=()"),
        ("hopper", {"hidden_size": 257}, "at most 256, not 257"),
        ("hopper", {"peephole": True}, "has no peephole"),
        ("hopper", {"kind": "fed back"}, "has no parameters"),
    ],
)
def test_a_kernel_names_what_it_cannot_run(backend, options, reason):
    assert reason in BACKENDS[backend].unsupported_reason(half_job(**options), Target("cuda"))


@for_each_kernel
def test_a_kernel_names_an_operation_that_it_lacks(backend):
    cell = nn.Cell(lambda memory, total: (memory, jnp.tan(total)), (None,))
    with pytest.raises(ValueError, match="has no rule for the cell's tan"):
        nn.Recurrent.init(jax.random.key(0), cell, 3, 4)(X, backend=backend)


@new_enough
@pytest.mark.parametrize("precision", ["highest", "float32", "BF16_BF16_F32_X6", None, "high"])
def test_ampere_leaves_float32_to_xla_when_more_than_tf32_is_asked_for(precision):
    half = half_job()
    with jax.default_matmul_precision(precision):
        reason = ampere.unsupported_reason(replace(half, x=half.x.astype("f")), Target("cuda"))
        assert (reason is None) == (precision in (None, "high"))
        assert ampere.unsupported_reason(half, Target("cuda")) is None


@for_each_kernel
def test_auto_takes_a_kernel_only_for_steps_that_the_check_compares(backend):
    def is_taken(*arguments, **options):
        job = half_job(*arguments, **options)
        return BACKENDS[backend].why_not_auto(job, Target("cuda"), False) is None

    assert is_taken("lstm") and is_taken("gru")
    assert not (is_taken("coupled") or is_taken(activation="relu"))
    assert backend == "hopper" or not is_taken(zoneout=0.1)  # Hopper cannot run it at all.
