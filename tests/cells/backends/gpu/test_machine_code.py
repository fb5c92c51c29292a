"""Both kernels compile to machine code for their GPUs, and spill and stall no more than they did.

To print the figures, run `PYTHONPATH=.:tests python` on this file, with a GPU's name.
"""

import json
import re
import sys

import jax
import jax.numpy as jnp
import pytest
from child_process import run_python
from gpu_compiler import GPUS, compile_for, compiling_on, devices, loop_launches
from jax import lax
from recurrent_oracle import make

import nnlib as nn

pytestmark = pytest.mark.gpu_compile

# Issue cycles a step, forward and backward, and spilled bytes: on JAX 0.11, and on later versions.
RECORDED = {
    "A100": {
        "ampere lstm 64 float32": [(1330, 0), (1329, 0)],
        "ampere lstm 128 float32": [(1642, 0), (1654, 0)],
        "ampere lstm 128 float32 masked": [(1715, 0), (1686, 0)],
        "ampere gru 128 bfloat16 masked": [(1150, 0), (1132, 0)],
    },
    "RTX 4090": {
        "ampere lstm 64 float32": [(1268, 0), (1260, 0)],
        "ampere lstm 128 float32": [(1552, 0), (1540, 0)],
        "ampere lstm 128 float32 masked": [(1640, 0), (1638, 0)],
        "ampere gru 128 bfloat16 masked": [(1083, 0), (1071, 0)],
    },
    "H100": {
        "ampere lstm 64 float32": [(1071, 0), (990, 0)],
        "ampere lstm 128 float32": [(1309, 0), (1229, 0)],
        "ampere lstm 128 float32 masked": [(1437, 4), (1358, 0)],
        "ampere gru 128 bfloat16 masked": [(1053, 0), (1015, 0)],
        "ampere lstm 64 bfloat16": [(873, 0), (833, 0)],
        "ampere gru 64 float32": [(914, 0), (867, 0)],
        "ampere gru 128 float32": [(1136, 0), (1101, 0)],
        "hopper lstm 64 bfloat16 masked": [(2144, 0), (2051, 0)],
        "hopper gru 128 float16 masked": [(2262, 0), (2330, 0)],
        "hopper lstm 256 bfloat16 masked": [(4283, 560), (4262, 448)],
    },
    "B200": {
        "ampere lstm 64 float32": [(1113, 0), (994, 0)],
        "ampere lstm 128 float32": [(1473, 8), (1329, 0)],
        "ampere lstm 128 float32 masked": [(1543, 80), (1393, 0)],
        "ampere gru 128 bfloat16 masked": [(1157, 0), (1008, 0)],
    },
}
SLACK = 1.05  # For another version of the assembler.


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def compile_gradient(gpu, backend, layer, x, masked=False, wrap=lambda f: f, **others):
    def loss(layer, x, flags):
        return jnp.sin(layer(x, backend=backend, **flags, **others)[0].astype("f")).sum()

    flags = dict.fromkeys(["mask", "reset"] if masked else [], shaped(*x.shape[:2], dtype=bool))
    return compile_for(gpu, wrap(jax.grad(loss, (0, 1))), layer, x, flags)


def figures(gpu, name):
    backend, kind, width, dtype, *masked = name.split()
    layer, x = make(kind, int(width), int(width)), shaped(16, 256, int(width), dtype=dtype)
    forward, backward = compile_gradient(gpu, backend, layer, x, masked).kernels
    # One trip of either loop is two steps.
    cycles = (forward.loop_cycles + backward.loop_cycles) // 2
    return cycles, forward.spilled_bytes + backward.spilled_bytes


@pytest.mark.parametrize("gpu", GPUS)
def test_issue_cycles_and_spills_have_not_grown(gpu):
    measured = json.loads(run_python(__file__, gpu))
    for name, recorded in RECORDED[gpu].items():
        (cycles, spilled), before = measured[name], recorded[jax.__version_info__ >= (0, 12)]
        assert before[0] / 2 < cycles <= SLACK * before[0] and spilled <= SLACK * before[1], (
            measured
        )


def test_both_directions_of_every_member_of_an_ensemble_are_one_launch_each_way():
    layer = make("gru", 5, 100, bidirectional=True)
    ensemble = jax.tree.map(lambda w: shaped(3, *w.shape), layer)
    over_weights = lambda f: jax.vmap(f, (0, None, None))  # noqa: E731
    program = compile_gradient("H100", "ampere", ensemble, shaped(3, 7, 5), True, over_weights)
    assert program.executable.as_text().count('custom_call_target="mosaic_gpu') == 2
    assert loop_launches(program.executable) == 0


@pytest.fixture(scope="module")
def inference():
    layer, x = make("lstm", 64, 128), shaped(8, 6, 64)
    (kernel,) = compile_for("H100", lambda f, x: f(x, backend="ampere")[0], layer, x).kernels
    return kernel


def test_inference_stores_only_the_outputs_and_the_last_state(inference):
    # Two stores write a tile. At most, all six steps are unrolled, and one is written twice.
    assert 0 < len(re.findall(r" STG?\.E", inference.assembly)) <= 2 * (7 + 2)


def test_every_thread_arrives_at_the_barriers(inference):
    """They are all that orders a warpgroup's own warps, which the interpreter cannot tell apart."""
    (counted,) = re.findall(r"mbarrier\.init.*, (\S+);", inference.ptx)
    assert counted == "256" or re.search(rf"mov.*{counted}, 256;", inference.ptx)
    arrivals = re.findall(r".*mbarrier\.arrive.*", inference.ptx)
    assert arrivals and not any("@" in line for line in arrivals)  # None has a predicate.


def test_ampere_compiles_for_two_gpus_under_shard_map():
    mesh = jax.sharding.Mesh(devices("H100", 2), ("batch",))
    layer, rows = make("gru", 5, 20), jax.P("batch")
    run = jax.shard_map(
        lambda f, x: f(x, backend="ampere")[0], mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows
    )
    x = jax.ShapeDtypeStruct((6, 4, 5), jnp.bfloat16, sharding=jax.NamedSharding(mesh, rows))
    with compiling_on(mesh.devices[0]):
        text = jax.jit(jax.grad(lambda f, x: run(f, x).sum())).lower(layer, x).compile().as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 2 and "all-gather" not in text


def every_operation(memory, a, b):
    unary = [jnp.abs, jnp.cos, jnp.sin, jnp.exp, jnp.exp2, jnp.log, jnp.sqrt, jnp.square, jnp.sign]
    unary += [jnp.round, jnp.floor, jnp.ceil, jnp.expm1, lax.rsqrt, lax.erf, lax.stop_gradient]
    unary += [jax.nn.softplus, jax.nn.gelu, jax.nn.elu, jax.nn.relu6, jax.nn.silu, jnp.copy]
    terms = [function(a) for function in unary] + [
        a**b,
        a**-3,
        jnp.arctan2(a, b),
        jnp.minimum(a, b),
    ]
    terms += [
        lax.clamp(0.0, a, 1.0),
        jnp.isfinite(a) & ~(a <= b) | (a != b) ^ (a >= b),
        lax.erfc(a),
    ]
    return jnp.full_like(memory, 0.5), jnp.float32(2) * sum(terms, memory)


@pytest.mark.parametrize("backend", ["ampere", "hopper"])
def test_every_operation_that_a_kernel_accepts_compiles(backend):
    layer = nn.Recurrent.init(jax.random.key(0), nn.Cell(every_operation, (None, "relu")), 3, 4)
    x = shaped(2, 1, 3, dtype=jnp.float16)
    assert len(compile_gradient("H100", backend, layer, x).kernels) == 2


@pytest.mark.parametrize(
    ("backend", "kind", "options"),
    [
        ("ampere", "lstm", {"peephole": True, "heads": 2, "zoneout": 0.1, "activation": "relu"}),
        ("ampere", "fed back", {"learn_initial_state": True, "recurrent_dropout": 0.1}),
        ("ampere", "slstm", {"remat": True}),
        ("hopper", "scattered", {}),
    ],
)
def test_settings_and_cells_compile_at_odd_sizes(backend, kind, options):
    layer, x = make(kind, 5, 70, **options), shaped(3, 5, 5, dtype=jnp.bfloat16)
    assert len(compile_gradient("H100", backend, layer, x, True, key=jax.random.key(0)).kernels) > 1


if __name__ == "__main__":
    print(json.dumps({name: figures(sys.argv[1], name) for name in RECORDED[sys.argv[1]]}))
