"""A gradient over a sharded batch, in each of JAX's ways of sharding it."""

import re

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh_for(way):
    axis_type = AxisType.Explicit if way == "explicit" else AxisType.Auto
    return jax.make_mesh((jax.device_count(),), ("data",), (axis_type,))


def sharded_gradient(way, loss, weights, *batch):
    """The gradients of `weights` and of the batch's first array, and what moves between devices.

    `way` is "auto", "explicit", "manual" for `shard_map`, or "unchecked" for that without types.
    """
    mesh, function = mesh_for(way), loss
    if way in ("manual", "unchecked"):
        function = jax.shard_map(
            lambda *arguments: jax.lax.psum(loss(*arguments), "data"),
            mesh=mesh,
            in_specs=(P(), *[P("data")] * len(batch)),
            out_specs=P(),
            check_vma=way == "manual",
        )
    batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
    compiled = jax.jit(jax.grad(function, (0, 1))).lower(weights, *batch).compile()
    moves = re.findall(r" (all-gather|all-to-all|collective-permute)\(", compiled.as_text())
    return compiled(weights, *batch), moves
