"""An identity that lowers only for CUDA, so that other platforms get an error with the reason.

Tracing cannot tell: a machine without a GPU may be exporting for one.
"""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array

_guard = Primitive("cuda_only")


def cuda_only(x: Array) -> Array:
    return _guard.bind(x)


def _refuse(context: Any, x: Any) -> Any:
    platforms = ", ".join(context.module_context.platforms)
    raise ValueError(f"backend='hopper' needs a Hopper GPU, but this is compiled for {platforms}.")


_guard.def_impl(lambda x: x)
_guard.def_abstract_eval(lambda x: x)
mlir.register_lowering(_guard, _refuse)
mlir.register_lowering(_guard, lambda _, x: [x], platform="cuda")
