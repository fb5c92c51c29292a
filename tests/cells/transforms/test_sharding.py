"""A batch sharded over four devices, in each of JAX's three ways of sharding it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from child_process import run_python
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from random_jobs import cpu_kernels
from recurrent_oracle import assert_close, make, normal
from sharded_gradients import sharded_gradient

import cells
import nnlib as nn


def loss(layer, x, lengths):
    outputs, state = layer(x, lengths=lengths)
    # What an accelerator runs, and a CPU does not by default.
    outputs += layer(x, backend="xla")[0]
    fused = cells.gru_step(x[:, 0, :1], x[:, 1], x[:, 2], layer.weights[0].bias[:3], lengths)
    return jnp.sin(outputs).sum() + state.c.sum() + fused.sum()


def check_sharded_gradients():
    layer, x, lengths = make("lstm", bidirectional=True), normal(8, 5, 3), np.arange(8) % 6
    expected = jax.jit(jax.grad(loss, (0, 1)))(layer, x, lengths)
    for way in "auto", "explicit", "manual":
        gradients, moves = sharded_gradient(way, loss, layer, x, lengths)
        assert_close(gradients, expected)
        assert not moves, f"{way} sharding moves activations: {moves}"


def check_plain_input_beside_arrays_on_a_mesh():
    layer, x, state = make("gru"), normal(8, 5, 3), normal(8, 1, 4)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    gradient = jax.jit(jax.value_and_grad(lambda f, state: jnp.sin(f(x, state)[0]).sum()))
    expected = gradient(layer, state)
    assert_close(gradient(jax.device_put(layer, NamedSharding(mesh, P())), state), expected)
    assert_close(gradient(layer, jax.device_put(state, NamedSharding(mesh, P("data")))), expected)


def check_the_kernel_runs_only_where_it_has_whole_arrays():
    layer, x = make("gru"), normal(8, 5, 3)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    rows, gradient = NamedSharding(mesh, P("data")), jax.grad(lambda x: layer(x)[0].sum())
    manual = partial(jax.shard_map, gradient, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    alone = cpu_kernels(jax.jit(gradient).lower(x))
    for function, kernels in [
        (jax.jit(gradient, in_shardings=rows), set()),
        (jax.jit(manual(axis_names={"data"})), set()),
        (jax.jit(manual()), alone),
    ]:
        assert cpu_kernels(function.lower(x)) == kernels
        assert_close(function(x), gradient(x))
    assert "sharded" in layer.backend_for(jax.device_put(x, rows)).reason


def check_vmap_and_forward_mode_over_an_explicit_axis():
    layer, x = make("lstm"), normal(8, 5, 3)
    layers = jax.tree.map(lambda w: normal(8, *w.shape), layer)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))

    def each(layer, x):
        def f(x):
            return layer(x)[0].sum() + cells.gru_step(x[0, :1], x[1], x[2], x[3]).sum()

        return jax.grad(f)(x), jax.jvp(f, [x], [x])

    split_layers, split_x = jax.device_put((layers, x), NamedSharding(mesh, P("data")))
    over_inputs, over_both = jax.jit(jax.vmap(each, (None, 0))), jax.jit(jax.vmap(each))
    assert_close(over_inputs(layer, split_x), over_inputs(layer, x), 1e-4)
    assert_close(over_both(split_layers, split_x), over_both(layers, x), 1e-4)


def check_a_second_batch_axis_and_a_scan_on_an_explicit_mesh():
    layer, x, lengths = make("gru"), normal(2, 4, 5, 3), np.arange(4)
    expected = layer(x), layer(x[0], lengths=lengths)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        assert_close(layer(jax.device_put(x, P(None, "data"))), expected[0])
        rows = jax.device_put(x[0], P("data"))
        assert_close(
            nn.scan(layer.step, layer.initial_state(4), rows, lengths=lengths), expected[1]
        )


def test_sharded_gradients_match_one_device_without_gathering():
    run_python(__file__, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")


if __name__ == "__main__":
    check_sharded_gradients()
    check_plain_input_beside_arrays_on_a_mesh()
    check_the_kernel_runs_only_where_it_has_whole_arrays()
    check_vmap_and_forward_mode_over_an_explicit_axis()
    check_a_second_batch_axis_and_a_scan_on_an_explicit_mesh()
