"""The Hopper back end: lowering and the work around the kernels anywhere, the kernels on a GPU."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_python
from random_jobs import random_job
from recurrent_oracle import CELLS, assert_close, make, normal, random_like, random_state

import cells
from cells.activations import activate
from cells.backends import hopper
from cells.backends.hopper import passes
from cells.backends.hopper.layout import gate_order
from cells.backends.job import Target
from cells.backends.timeline import Timeline

new_enough = pytest.mark.skipif(
    jax.__version_info__ < hopper.OLDEST_JAX, reason="the Hopper kernels need JAX 0.11.2"
)


def on_hopper(test):
    device = jax.devices()[0]
    reason = getattr(device, "compute_capability", None) != "9.0" and "needs a Hopper GPU"
    return pytest.mark.gpu(pytest.mark.skipif(bool(reason), reason=f"{reason}")(new_enough(test)))


@partial(jax.jit, static_argnums=0)
def with_gradients(backend, layer, x, state, flags):
    result, pull = jax.vjp(lambda f, *a: f(*a, backend=backend, **flags), layer, x, state)
    return result, pull(jax.tree.map(jnp.cos, result))


def case(kind, steps, batch, width, dtype, **options):
    layer = make(kind, 5, width, **options)
    mask, reset = normal(2, batch, steps) < np.array([1, -1.3])[:, None, None]
    mask[0] = batch == 1
    x = np.where(mask[..., None], normal(batch, steps, 5), np.nan).astype(dtype)
    return layer, x, random_state(layer, batch), {"mask": mask, "reset": reset}


def assert_matches_float32(got, layer, x, *rest):
    expected = with_gradients("reference", layer, x.astype("f"), *rest)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.float64(a) - b) <= 2e-2 * np.linalg.norm(b)  # bfloat16 has 8 bits.


@new_enough
@pytest.mark.parametrize(
    ("kind", "steps", "batch", "width", "dtype"),
    [
        ("lstm", 1, 1, 20, jnp.bfloat16),
        ("lstm", 5, 17, 256, jnp.float16),
        ("gru", 2, 32, 128, jnp.float16),
        ("gru", 4, 3, 150, jnp.bfloat16),
        ("rnn", 3, 3, 64, jnp.bfloat16),
        ("slstm", 3, 3, 256, jnp.bfloat16),
        ("scattered", 3, 3, 70, jnp.float16),
    ],
)
def test_both_kernels_lower_for_cuda(kind, steps, batch, width, dtype):
    traced = with_gradients.trace("hopper", *case(kind, steps, batch, width, dtype))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2


@new_enough
def test_vmap_and_hessian_lower_for_cuda():
    layer, x = make("gru"), normal(2, 3, 3, dtype=jnp.bfloat16)

    def loss(x):
        return jnp.sin(layer(x, backend="hopper")[1]).sum()

    traced = jax.jit(jax.vmap(lambda x: (jax.grad(loss)(x), jax.hessian(loss)(x)))).trace(x)
    assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def gradient_for_cuda(x, wrap=lambda f: f):
    layer = make("gru", 3, 128)
    gradient = jax.grad(lambda x: layer(x, backend="hopper")[1].sum())
    return jax.jit(wrap(gradient)).trace(x).lower(lowering_platforms=("cuda",)).as_text()


def check_lowering_on_two_devices():
    """A kernel that took a mapped axis for its own grid's would read the device's number."""
    x = normal(2, 32, 3, 3, dtype=jnp.bfloat16)
    for axis in "batch", "units":
        mesh = jax.make_mesh((2,), (axis,), (jax.sharding.AxisType.Auto,))
        sharded = partial(jax.shard_map, mesh=mesh, in_specs=jax.P(axis), out_specs=jax.P(axis))
        for text in (
            gradient_for_cuda(x[0], sharded),
            gradient_for_cuda(x, partial(jax.pmap, axis_name=axis)),
        ):
            assert text.count("@mosaic_gpu") == 2
            assert not re.search(
                "partition_id|replica_id|nvshmem|uses_xla_collective_metadata = true", text
            )


@new_enough
def test_the_kernels_lower_under_shard_map_and_pmap_whatever_the_axis_is_called():
    script = f"import runpy; runpy.run_path({__file__!r})['check_lowering_on_two_devices']()"
    run_python("-c", script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


@new_enough
def test_the_kernels_lower_with_64_bit_integers():
    with jax.enable_x64():
        assert gradient_for_cuda(normal(2, 5, 3, dtype=jnp.bfloat16)).count("@mosaic_gpu") == 2


@pytest.mark.parametrize("platforms", [("cuda",), ("cpu", "cuda")])
def test_an_export_holds_no_kernel_for_one_model_of_gpu(platforms):
    layer, x = make("lstm"), normal(2, 3, 3, dtype=jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda x: layer(x, backend="hopper")[1].h.sum()))
    text = jax.export.export(gradient, platforms=platforms)(x).mlir_module()
    assert "dot_general" in text and "custom_call" not in text


@new_enough
def test_every_device_must_be_a_hopper_gpu():
    h100, a100 = (
        SimpleNamespace(compute_capability=c, device_kind=k)
        for c, k in [("9.0", "H100"), ("8.0", "A100")]
    )
    job = random_job(make("lstm"), Timeline())
    job = replace(job, x=job.x.astype(jnp.bfloat16), h_scale=None)
    assert hopper.unsupported_reason(job, Target("cuda", (h100, h100))) is None
    assert "not A100" in hopper.unsupported_reason(job, Target("cuda", (h100, a100)))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_asking_for_hopper_elsewhere_is_an_error_with_the_reason():
    with pytest.raises(ValueError, match=r"needs a Hopper GPU|needs JAX 0\.11\.2"):
        make("lstm")(normal(2, 3, 3, dtype=jnp.bfloat16), backend="hopper")
    with pytest.raises(ValueError, match="at most 256, not 257"):
        make("lstm", 3, 257)(normal(2, 3, 3, dtype=jnp.bfloat16), backend="hopper")


def test_importing_starts_no_device_and_loads_nothing_heavy():
    script = """
import sys, nnlib
from jax._src import xla_bridge
heavy = {"jax.experimental.pallas", "optax", "chex", "matplotlib", "torch", "onnx", "tqdm"}
print(xla_bridge.backends_are_initialized(), heavy & set(sys.modules))
"""
    assert run_python("-c", script) == "False set()\n"


def scan_in_kernel_layout(cell, nudges, xw, u, h0, memory0, flags, from_totals=False):
    """What the kernels compute, on [features, batch] arrays ordered (block, gate, unit)."""

    def split(packed, count):
        return list(packed.reshape(-1, count, 64, packed.shape[-1]).swapaxes(0, 1))

    def merge(parts):
        return jnp.stack(parts, 1).reshape(-1, parts[0].shape[-1])

    def step(state, inputs):
        nudge, total, (live, carries_state) = inputs
        initial = jax.tree.leaves(cell.initial_state)
        h, *memory = (
            jnp.where(carries_state > 0, a, b) for a, b in zip(state, initial, strict=True)
        )
        totals = split(total + nudge, len(cell.gates))
        for j, su in enumerate(split(u.T @ merge([h]), len(cell.recurrent))):
            # Saved totals already hold the product, so take only its gradient.
            totals[j] += su - jax.lax.stop_gradient(su) if from_totals else su
        gates = [activate(a, totals[gate_order(cell).index(j)]) for j, a in enumerate(cell.gates)]
        new_memory, new_h = cell.update(jax.tree.structure(cell.initial).unflatten(memory), *gates)
        pairs = zip([new_h, *jax.tree.leaves(new_memory)], [h, *memory], strict=True)
        new = [jnp.where(live > 0, a, b) for a, b in pairs]
        return new, (merge(new[:1]), merge(state[1:]), merge(totals))

    first = split(h0.astype("f"), 1) + split(memory0, len(memory0) // len(h0))
    last, (hs, memories, totals) = jax.lax.scan(step, first, (nudges, xw, flags))
    return hs.astype(u.dtype), memories, totals.astype(u.dtype), merge(last[1:])


def emulated_kernel(name, cell):
    def forward(xw, ut, *rest):
        assert xw.shape[2] % 16 == 0 and ut.shape[1] % 64 == 0
        return scan_in_kernel_layout(cell, jnp.zeros(xw.shape), xw, ut.T, *rest)

    def backward(d_hs, d_memory, memories, totals, u, flags):
        def run(nudges, h0, memory0):
            return scan_in_kernel_layout(cell, nudges, totals, u, h0, memory0, flags, True)[::3]

        _, pull = jax.vjp(run, jnp.zeros(totals.shape), jnp.zeros(d_hs.shape[1:]), memories[0])
        d_totals, d_h0, d_memory0 = pull((d_hs, d_memory))
        return d_totals.astype(u.dtype), d_h0, d_memory0

    return {"forward": forward, "backward": backward}[name]


@pytest.fixture
def pretend_hopper(monkeypatch):
    monkeypatch.setattr(passes, "kernel", emulated_kernel)
    unsupported_reason = hopper.unsupported_reason
    monkeypatch.setattr(
        hopper, "unsupported_reason", lambda job, _: unsupported_reason(job, Target("cuda"))
    )
    monkeypatch.setattr(hopper, "OLDEST_JAX", (0,))
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("kind", "width"), [("gru", 70), ("slstm", 65), ("scattered", 3)])
def test_padding_and_layout_around_emulated_kernels(pretend_hopper, kind, width):
    arguments = case(kind, 5, 3, width, jnp.float16, reverse=True)
    got = with_gradients("hopper", *arguments)
    assert_matches_float32(got, *arguments)
    assert_close(*jax.tree.map(lambda part: part[0], (got[0][1], arguments[2])), 0)


def test_auto_leaves_out_a_users_cell():
    jobs = [random_job(make(kind), Timeline()) for kind in ("lstm", "gru", "coupled")]
    assert [hopper.why_not_auto(job, Target("cuda")) is None for job in jobs] == [True, True, False]


@on_hopper
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn", *CELLS])
@pytest.mark.parametrize(
    "shape", [(1, 16, 64), (2, 1, 128), (7, 33, 150), (35, 1024, 256), (10_000, 3, 200)], ids=str
)
def test_kernels_match_the_float32_reference_and_repeat_bit_for_bit(shape, kind, dtype):
    arguments = jax.device_put(case(kind, *shape, dtype, bidirectional=True))
    got = with_gradients("hopper", *arguments)
    assert_matches_float32(got, *arguments)
    for _ in range(50):
        again = jax.tree.map(jnp.array_equal, with_gradients("hopper", *arguments), got)
        assert jax.tree.all(again)


@on_hopper
@pytest.mark.parametrize("cell", [cells.LSTM, cells.GRU])
def test_the_kernel_runs_under_vmap(cell):
    layer, x = make(cell.update.__name__, 3, 100), normal(2, 3, 9, 3, dtype=jnp.bfloat16)
    ensemble = jax.tree.map(lambda *a: np.stack(a), layer, random_like(layer, 1, 0.1))
    got, expected = (
        jax.vmap(lambda f, x, name=name: f(x, backend=name))(ensemble, x)
        for name in ("hopper", "xla")
    )
    assert_close(got, expected, 5e-2)
