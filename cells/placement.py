"""Running on arrays that are spread over several devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec


def vary_together(tree: Any) -> Any:
    """Under `shard_map`, mark every leaf as varying along each axis that any of them does.

    Loop carries and hand-written gradients then have one type, and JAX sums the weights' gradients.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves(tree)))
    if not axes:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying"), tree)


def _varying(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def is_spread(x: Any) -> bool:
    """Whether `x` lives on a mesh that the compiler, not `shard_map`, divides the work over."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())


def batch_parallel(function: Callable[..., Any], x: Any, batch_axis: int) -> Callable[..., Any]:
    """Let the compiler place `function`'s work even if an argument's mesh has explicit axes.

    `function` returns outputs that are sharded like the batch of `x`, and a batch-first state.
    """
    batch = jax.typeof(x).sharding.spec[batch_axis]
    specs = PartitionSpec(*[None] * batch_axis, batch), PartitionSpec(batch)

    def run(*args: Any) -> Any:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            placed = tuple(NamedSharding(mesh, spec) for spec in specs)
            return jax.sharding.auto_axes(function, out_sharding=placed)(*args)

    return run
