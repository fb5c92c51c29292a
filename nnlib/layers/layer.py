"""What all layers share: being a frozen pytree, a short repr, and their initialisation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from cells.checks import Unmet, as_floating, check_count, describe
from cells.precision import wide_dtype
from cells.quantized import is_quantized

Initializer = Callable[[PRNGKeyArray, tuple[int, ...], Any], Array]


def setting(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is static: part of the pytree's structure, not one of its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(setting,))
class Layer:
    """Subclasses are frozen dataclasses and pytrees. A constructor checks only the settings."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)
        jax.tree_util.register_dataclass(cls)

    def __new__(cls, *sizes: object, **fields: object) -> Self:
        if sizes or fields.keys() - cls.__dataclass_fields__.keys():
            raise TypeError(
                f"{cls.__name__}(...) takes only the keywords {list(cls.__dataclass_fields__)}. "
                f"To make new weights, call {cls.__name__}.init(key, ...)."
            )
        return super().__new__(cls)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self, is_quantized)
        count = sum(math.prod(getattr(leaf, "shape", ())) for leaf in leaves)
        return f"{type(self).__name__}({', '.join(self._summary())}; {count:,} parameters)"

    def _summary(self) -> list[str]:
        """Each field that is not at its default, with arrays shown by dtype and shape."""
        fields = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return [
            f"{field.name}={describe(value)}"
            for field, value in fields
            if value is not field.default
        ]


def uniform(fan: int) -> Initializer:
    """PyTorch's default: uniform within ±1/√fan."""
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -(fan**-0.5), fan**-0.5)


def draw(init: Initializer, key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Draw in float32 or wider, and then round: JAX has no QR in half precision, for one."""
    return jnp.asarray(init(key, shape, wide_dtype(dtype)), dtype)


def for_each_row(weight: Array, x: Array) -> Array:
    """`weight` with the rank and dtype of `x`, as JAX's strict modes require."""
    return jax.lax.broadcast_to_rank(jnp.asarray(weight).astype(x.dtype), x.ndim)


def check_single(weight: Array, rank: int) -> None:
    """`vmap` of `init` stacks layers, and only `vmap` can call such a stack."""
    if weight.ndim != rank:
        got = f"{describe(weight)}; to run a stack of layers, call it under jax.vmap"
        raise Unmet(f"one layer's weights, with {rank} axes", got)


def check_init(dtype: DTypeLike, **sizes: int) -> None:
    """Refuse parameters that are not floating, and sizes that are not positive integers."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise Unmet("a floating dtype", jnp.dtype(dtype), TypeError)
    for name, size in sizes.items():
        check_count(name, size)


def as_input(name: str, x: Any, width: int) -> Array:
    """`x` as a JAX array, which must be floating and of shape [..., width]."""
    x = as_floating(name, x)
    if x.shape[-1:] != (width,):
        raise Unmet(f"{name} of shape [..., {width}]", describe(x))
    return x
