"""Which dtype each part of a recurrence uses, and how exact its products are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PyTree

R = TypeVar("R")


class PrecisionSettings(NamedTuple):
    """JAX's settings at a call, for its derivatives and kernels.

    Those are traced later, when the caller may have left the `with` block that made the settings.
    """

    matmul: str | None
    x64: bool

    @classmethod
    def current(cls) -> Self:
        values = jax.config.values
        return cls(values["jax_default_matmul_precision"], values["jax_enable_x64"])

    @contextmanager
    def restored(self) -> Iterator[None]:
        with jax.default_matmul_precision(self.matmul), jax.enable_x64(self.x64):
            yield


@contextmanager
def numpy_promotion() -> Iterator[None]:
    """For functions that promise to promote and broadcast, whatever JAX's strict modes say."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def wide_dtype(*values: ArrayLike | DTypeLike) -> np.dtype:
    """The dtype of states, gates and sums: float32 or wider."""
    # JAX will not promote eight-bit floats, so narrow values are left out instead.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(
            jnp.float32, *(x for x in values if jnp.result_type(x).itemsize >= 4)
        )


def operand_dtype(dtype: np.dtype, platform: str) -> np.dtype:
    """The dtype of the products' operands, for input of `dtype`. Half precision slows a CPU."""
    return wide_dtype(dtype) if platform == "cpu" else dtype


def for_platform(function: Callable[..., R], *arguments: PyTree) -> R:
    """`function(platform, *arguments)`, where lowering decides: "cpu" or "accelerator"."""
    cpu, accelerator = partial(function, "cpu"), partial(function, "accelerator")
    return lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def with_operand_dtype(function: Callable[..., R], dtype: np.dtype, *arguments: PyTree) -> R:
    """`function(operand_dtype(dtype, platform), *arguments)`, traced only once if it can be."""
    if operand_dtype(dtype, "cpu") == dtype:
        return function(dtype, *arguments)
    return for_platform(lambda on, *given: function(operand_dtype(dtype, on), *given), *arguments)


def product(subscripts: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """An einsum of operands in `dtype`, summed and returned in float32 or wider."""
    return jnp.einsum(
        subscripts, a.astype(dtype), b.astype(dtype), preferred_element_type=wide_dtype(dtype)
    )


def matmul(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    return product("...i,io->...o", x, weight, dtype)
