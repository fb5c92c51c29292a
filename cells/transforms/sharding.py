"""Where a program will run, and arrays that are spread over several devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from cells.backends.job import Target

Tree = TypeVar("Tree")


def lowering_target(context: mlir.LoweringRuleContext, platform: str | None) -> Target:
    """What `context` lowers for. A `platform` of None is one that has no rule of its own.

    JAX documents none of these fields, so the tests lower in each way that they tell apart.
    """
    module, axes = context.module_context, context.module_context.axis_context
    platform = platform or (context.platforms or module.platforms)[0]
    if isinstance(axes, mlir.ShardingContext):
        partitioned = axes.num_devices > 1
    else:  # Inside `shard_map`.
        partitioned = _has_automatic_axis(axes.mesh, axes.manual_axes)
    # A program may be lowered for one platform while its arrays lie on another.
    devices = [] if module.backend is None else module.backend.devices()
    devices = [device for device in devices if _platform(device) == platform]
    return Target(platform, tuple(devices), partitioned, module.lowering_parameters.for_export)


def likely_target(arrays: PyTree) -> Target:
    """What a call on `arrays` would be lowered for. Traced arrays get the default device."""
    leaves = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    traced = [x for x in leaves if isinstance(x, jax.core.Tracer)]
    placed = [x for x in leaves if not isinstance(x, jax.core.Tracer) and x.committed]
    with jax.ensure_compile_time_eval():
        devices = (placed or [jnp.zeros(())])[0].sharding.device_set
    device: Any = next(iter(devices))
    partitioned = any(map(is_partitioned, traced)) if traced else len(devices) > 1
    return Target(_platform(device), tuple(device.client.devices()), partitioned)


def _platform(device: jax.Device) -> str:
    """Its name in lowering, where "gpu" is either "cuda" or "rocm"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def is_partitioned(x: Array) -> bool:
    """Whether `x` lives on a mesh that the compiler, not `shard_map`, divides the work over."""
    mesh = jax.typeof(x).sharding.mesh
    return _has_automatic_axis(mesh, mesh.manual_axes)


def _has_automatic_axis(mesh: Mesh | AbstractMesh, manual: frozenset[str]) -> bool:
    return any(size > 1 and axis not in manual for axis, size in mesh.shape.items())


def type_like(x: ShapedArray, shape: tuple[int, ...], dtype: np.dtype) -> ShapedArray:
    """An array type on the mesh of `x`, which varies over the same axes."""
    unsharded = x.sharding.update(spec=PartitionSpec())
    return x.update(shape=shape, dtype=dtype, weak_type=False, sharding=unsharded)


def vary_together(tree: Tree) -> Tree:
    """Under `shard_map`, mark every leaf as varying along each axis that any of them does.

    Loop carries and hand-written gradients then have one type, and JAX sums the weights' gradients.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves(tree)))
    if not axes:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying"), tree)


def _varying(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def with_rows_like(x: Array, tree: Tree) -> Tree:
    """On a mesh with explicit axes, shard each leaf's first axis as that of `x` is."""
    sharding = jax.typeof(x).sharding

    def place(leaf: Array) -> Array:
        first, *rest = jax.typeof(leaf).sharding.spec
        if first is not None or sharding.spec[0] is None:
            return leaf
        return jax.sharding.reshard(
            leaf, sharding.update(spec=PartitionSpec(sharding.spec[0], *rest))
        )

    return jax.tree.map(place, tree)


def batch_parallel(
    function: Callable[..., Tree], x: Array, batch_axis: int, batch_axes: int = 1
) -> Callable[..., Tree]:
    """Let the compiler place `function`'s work even if an argument's mesh has explicit axes.

    `function` returns outputs that are sharded like the batch of `x`, and a batch-first state.
    """
    batch = jax.typeof(x).sharding.spec[batch_axis : batch_axis + batch_axes]
    specs = PartitionSpec(*[None] * batch_axis, *batch), PartitionSpec(*batch)

    def run(*args: PyTree) -> Tree:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            placed = tuple(NamedSharding(mesh, spec) for spec in specs)
            return jax.sharding.auto_axes(function, out_sharding=placed)(*args)

    return run
