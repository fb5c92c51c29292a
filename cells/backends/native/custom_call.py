"""Running a kernel inside an XLA program."""

import ctypes
import gc
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells.backends.native import host
from cells.backends.native.handler import Slot, handler_module
from cells.backends.native.team import Team
from cells.backends.native.tuning import usable_cores
from cells.backends.native.views import View

MOST_CELLS = 1000  # Machine code cannot be unloaded. This many cells keep about 150 MB.

_compiling = threading.Lock()  # XLA refuses a name that two threads both register.
_registered: set[str] = set()
_cells: set[str] = set()


class Variant(Protocol):
    """What a kernel's code depends on, besides the ranks and dtypes of its arrays."""

    @property
    def identity(self) -> tuple[object, ...]:
        """Its repr is equal, in any process, only for variants whose code is."""


class NoVariant:
    """For a kernel that has only one form."""

    identity = ()


class Kernel(Protocol):
    """A tree of arrays, with the code that runs on views of them."""

    def kernel(self, variant: Any, team: Team) -> None: ...


Arrays = TypeVar("Arrays", bound=Kernel)


@dataclass(frozen=True)
class InPlace:
    """An array that the kernel changes."""

    array: Array


def launch(
    arrays: Arrays, variant: Variant, threads: int, vmap_method: str = "broadcast_all"
) -> Arrays:
    """Run `arrays.kernel(variant, team)` on views, and return `arrays` as the kernel leaves it.

    The kernel reads the leaves that are arrays, changes those that are `InPlace`, and fills those
    that are `ShapeDtypeStruct`s.
    """
    leaves, tree = jax.tree.flatten(arrays)
    operands: list[Array] = [jnp.array([threads, usable_cores()], jnp.int32)]
    results: list[jax.ShapeDtypeStruct] = []
    slots, aliases = [], {}
    for leaf in leaves:
        x = leaf.array if isinstance(leaf, InPlace) else leaf
        written = isinstance(leaf, InPlace | jax.ShapeDtypeStruct)
        slots.append(Slot(written, len(results if written else operands), x.ndim, x.dtype.name))
        if isinstance(leaf, InPlace):
            aliases[len(operands)] = len(results)
        if written:
            results.append(jax.ShapeDtypeStruct(x.shape, x.dtype))
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            operands.append(x)

    def emit_kernel(team: Team, views: list[View]) -> None:
        jax.tree.unflatten(tree, views).kernel(variant, team)

    # The name follows from all that the code does, so JAX's persistent cache cannot mix kernels up.
    name = f"nnlib_{type(arrays).__name__.lower()}_{_digest(variant.identity, slots)}"
    _register(name, lambda: handler_module(name, emit_kernel, slots))
    call = jax.ffi.ffi_call(name, results, input_output_aliases=aliases, vmap_method=vmap_method)
    filled = call(*operands)
    return jax.tree.unflatten(
        tree, [(filled if s.written else operands)[s.position] for s in slots]
    )


def unsupported_reason(steps: object) -> str | None:
    """Why a cell, known by the repr of its `steps`, gets no kernel. If it gets one, it counts."""
    if len(_cells) >= MOST_CELLS and _digest(steps) not in _cells:
        return f"this process has compiled CPU kernels for {MOST_CELLS} different cells already"
    _cells.add(_digest(steps))
    return why_xla_refuses()


@cache
def why_xla_refuses() -> str | None:
    """XLA checks the interface's version when a function is registered."""
    jax.devices("cpu")  # Until the back end starts, registering only joins a queue.
    try:
        _register("nnlib_probe", lambda: handler_module("nnlib_probe", None, ()))
    except jax.errors.JaxRuntimeError as error:
        return f"XLA refused the CPU kernel ({error})"
    return None


def _register(name: str, emit_module: Callable[[], str]) -> None:
    with _compiling:
        if name not in _registered:
            with _collector_paused():
                address = ctypes.c_void_p(host.compile_function(emit_module(), name))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
            _registered.add(name)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Emitting makes so many objects that Python would scan its whole heap, JAX and all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
