"""A batch sharded over four devices, in each of JAX's three ways of sharding it."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from recurrent_oracle import assert_close, make, normal

import cells


def loss(layer, x, lengths):
    outputs, state = layer(x, lengths=lengths)
    outputs += layer(x, backend="xla")[
        0
    ]  # What an accelerator runs, and a CPU does not by default.
    fused = cells.gru_step(x[:, 0, :1], x[:, 1], x[:, 2], layer.weights[0].bias[:3], lengths)
    return jnp.sin(outputs).sum() + state.c.sum() + fused.sum()


def check_sharded_gradients():
    layer, x, lengths = make("lstm", bidirectional=True), normal(8, 5, 3), np.arange(8) % 6
    expected = jax.jit(jax.grad(loss, (0, 1)))(layer, x, lengths)
    for kind in ["auto", "explicit", "manual"]:
        mesh = jax.make_mesh(
            (4,), ("data",), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
        )
        function = loss
        if kind == "manual":
            specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P()}
            function = jax.shard_map(lambda *a: jax.lax.psum(loss(*a), "data"), mesh=mesh, **specs)
        batch = jax.device_put((x, lengths), NamedSharding(mesh, P("data")))
        compiled = jax.jit(jax.grad(function, (0, 1))).lower(layer, *batch).compile()
        assert_close(compiled(layer, *batch), expected)
        moves = re.findall(r" (all-gather|all-to-all|collective-permute)\(", compiled.as_text())
        assert not moves, f"{kind} sharding moves activations: {moves}"


def check_plain_input_beside_arrays_on_a_mesh():
    layer, x, state = make("gru"), normal(8, 5, 3), normal(8, 1, 4)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    gradient = jax.jit(jax.value_and_grad(lambda f, state: jnp.sin(f(x, state)[0]).sum()))
    expected = gradient(layer, state)
    assert_close(gradient(jax.device_put(layer, NamedSharding(mesh, P())), state), expected)
    assert_close(gradient(layer, jax.device_put(state, NamedSharding(mesh, P("data")))), expected)


def test_sharded_gradients_match_one_device_without_gathering():
    # The number of devices is fixed when JAX starts, so this needs a process of its own.
    settings = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    check_sharded_gradients()
    check_plain_input_beside_arrays_on_a_mesh()
