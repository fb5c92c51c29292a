"""Running a kernel inside an XLA program."""

import ctypes
import hashlib
import threading
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells.native import host
from cells.native.handler import Slot, handler_module
from cells.native.team import Team
from cells.native.views import View
from cells.placement import vary_together

_compiling = threading.Lock()  # XLA refuses a name that two threads both register.


@dataclass(frozen=True)
class InPlace:
    """An array that the kernel changes."""

    array: Array


def launch(arrays: Any, variant: Any, threads: int) -> Any:
    """Run `arrays.kernel(variant, team)` on views, and return `arrays` as the kernel leaves it.

    The kernel reads the leaves that are arrays, changes those that are `InPlace`, and fills those
    that are `ShapeDtypeStruct`s.
    """
    leaves, tree = jax.tree.flatten(arrays)
    operands: list[Any] = [jnp.int32(threads)]
    results: list[Any] = []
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

    with _compiling:
        target = _target(tree, variant, tuple(slots))
    call = jax.ffi.ffi_call(
        target, results, input_output_aliases=aliases, vmap_method="broadcast_all"
    )
    filled, _ = vary_together((call(*operands), operands))
    return jax.tree.unflatten(
        tree, [(filled if s.written else operands)[s.position] for s in slots]
    )


@cache
def refusal() -> str | None:
    """Why XLA will not call a kernel, if it will not. It checks the interface's version."""
    jax.devices("cpu")  # Until the back end starts, registering only joins a queue.
    try:
        with _compiling:
            _register(handler_module(lambda team, views: None, ()))
    except jax.errors.JaxRuntimeError as error:
        return f"XLA refused the CPU kernel ({error})"
    return None


@cache
def _target(tree: Any, variant: Any, slots: tuple[Slot, ...]) -> str:
    return _register(handler_module(partial(_emit_kernel, tree, variant), slots))


def _emit_kernel(tree: Any, variant: Any, team: Team, views: list[View]) -> None:
    jax.tree.unflatten(tree, views).kernel(variant, team)


@cache
def _register(module: str) -> str:
    """The name follows from the code, so that JAX's persistent cache cannot mix kernels up."""
    name = f"nnlib_{hashlib.sha256(module.encode()).hexdigest()[:16]}"
    address = ctypes.c_void_p(host.compile_function(module, "handle"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
    return name
