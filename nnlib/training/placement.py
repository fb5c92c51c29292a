"""Where a run's arrays live: on one device, or data parallel over a mesh and its processes."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from cells.checks import Unmet, describe, is_key

Result = TypeVar("Result")


class Trained(NamedTuple):
    """All that a step changes."""

    model: PyTree
    optimizer: PyTree
    state: PyTree


class Local:
    """No mesh: arrays stay where they are, and this process decides everything.

    `DataParallel` says what each method does when there is a mesh.
    """

    is_first_process = True
    is_only_process = True

    def context(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def put(self, trained: Trained) -> Trained:
        return trained

    def replicate(self, tree: PyTree) -> PyTree:
        return tree

    def shard_batch(self, batch: PyTree) -> PyTree:
        return batch

    def constrain(self, trained: Trained) -> Trained:
        return trained

    def replicate_state(self, trained: Trained) -> Trained:
        return trained

    def to_callers_mesh(self, tree: PyTree) -> PyTree:
        return tree

    def in_first_process(self, action: Callable[[], None]) -> None:
        """Run `action` in the first process, while the others wait."""
        self.in_every_process(action if self.is_first_process else lambda: None)

    def all_gather(self, number: int) -> list[int]:
        """The number that each process gave."""
        return [number]

    def in_every_process(self, action: Callable[[], Result]) -> Result:
        """Run `action` in each process. If it fails in one, raise in all, so that none hangs."""
        try:
            result = action()
        except Exception:
            self.all_gather(1)
            raise
        if any(failed := self.all_gather(0)):
            raise RuntimeError(f"fit failed in process {failed.index(1)}, whose error says why.")
        return result


class DataParallel(Local):
    """Every device holds the model, and its own rows of the batch and of the carried state."""

    def __init__(self, mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise Unmet("mesh to be a jax.sharding.Mesh", repr(mesh), TypeError)
        # With automatic axes, a loss written for one device needs no sharding annotations.
        self.mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        self.callers_mesh = mesh
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(mesh.axis_names))
        processes = sorted({device.process_index for device in mesh.devices.flat})
        self.is_first_process = jax.process_index() == processes[0]
        self.is_only_process = len(processes) == 1

    def context(self) -> contextlib.AbstractContextManager:
        return jax.set_mesh(self.mesh)

    def put(self, trained: Trained) -> Trained:
        """Place a run's arrays before its first step."""
        return jax.tree.map(self._put, trained, self._shardings(trained))

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: self._put(leaf, self.replicated), tree)

    def shard_batch(self, batch: PyTree) -> PyTree:
        def put(path: jax.tree_util.KeyPath, leaf: PyTree) -> jax.Array:
            if np.ndim(leaf) and not self._divides(leaf):
                raise Unmet(
                    f"axis 0 of a batch to divide among the mesh's {self.mesh.size} devices",
                    f"{describe(leaf)} at batch{jax.tree_util.keystr(path)}",
                )
            return self._put(leaf, self.by_rows if np.ndim(leaf) else self.replicated)

        return jax.tree.map_with_path(put, batch)

    def constrain(self, trained: Trained) -> Trained:
        """Inside a step, keep its results where `put` placed them."""
        return jax.lax.with_sharding_constraint(trained, self._shardings(trained))

    def replicate_state(self, trained: Trained) -> Trained:
        """Give each process all rows of the carried state, so that the first can save it."""
        if self.is_only_process:
            return trained
        return trained._replace(
            state=jax.jit(_identity, out_shardings=self.replicated)(trained.state)
        )

    def to_callers_mesh(self, tree: PyTree) -> PyTree:
        """Under `jax.set_mesh`, the caller's code accepts arrays on that mesh only."""
        if jax.sharding.get_abstract_mesh() != self.callers_mesh.abstract_mesh:
            return tree

        def move(leaf: PyTree) -> PyTree:
            if not isinstance(leaf, jax.Array):
                return leaf
            spec = leaf.sharding.spec  # type: ignore[attr-defined]
            return jax.device_put(leaf, NamedSharding(self.callers_mesh, spec))

        return jax.tree.map(move, tree)

    def all_gather(self, number: int) -> list[int]:
        if self.is_only_process:
            return [number]
        mine = jax.make_array_from_callback(
            (self.mesh.size,), self.by_rows, lambda _: np.array([number], np.int32)
        )
        with self.context():
            numbers = np.asarray(jax.jit(_identity, out_shardings=self.replicated)(mine)).tolist()
        owners = (device.process_index for device in self.mesh.devices.flat)
        return [number for _, number in sorted(set(zip(owners, numbers, strict=True)))]

    def _divides(self, leaf: PyTree) -> bool:
        return np.ndim(leaf) > 0 and np.shape(leaf)[0] % self.mesh.size == 0

    def _shardings(self, trained: Trained) -> Trained:
        state = jax.tree.map(
            lambda x: self.by_rows if self._divides(x) else self.replicated, trained.state
        )
        return jax.tree.map(lambda _: self.replicated, trained)._replace(state=state)

    def _put(self, leaf: PyTree, sharding: NamedSharding) -> jax.Array:
        if self.is_only_process or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, sharding)
        # Across processes device_put would compare their copies, and so wait at every step.
        if is_key(leaf):
            data = self._put(jax.random.key_data(leaf), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _identity(tree: PyTree) -> PyTree:
    return tree
