"""Argument checks whose errors say what came and what was needed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def describe(value: Any) -> str:
    """An array as `float32[2, 3]`, and anything else as its repr."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value)


def outline(tree: Any) -> str:
    """A tree with each leaf described."""
    return str(jax.tree.map(describe, tree)).replace("'", "")


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_counts(caller: str, *, least: int = 1, **counts: Any) -> None:
    for name, count in counts.items():
        if not is_integer(count) or count < least:
            needed = "a positive integer" if least == 1 else f"an integer of at least {least}"
            raise ValueError(f"{caller} needs {name} to be {needed}, but got {count!r}.")


def as_floating(caller: str, name: str, value: Any) -> Array:
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{caller} needs {name} to be floating, but got {describe(array)}.")
    return array


def check_shape(caller: str, name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(
            f"{caller} needs {name} of shape {list(shape)}, but got {describe(array)}."
        )


def check_state(caller: str, state: Any, shapes: Any) -> None:
    """`state` must be float32 or wider, and match the tree `shapes` of `ShapeDtypeStruct`s."""
    structure: Any = jax.tree.structure(state)
    if structure != jax.tree.structure(shapes):
        raise ValueError(
            f"{caller} needs a state like {outline(shapes)}, but got {outline(state)}."
        )
    for part, like in zip(jax.tree.leaves(state), jax.tree.leaves(shapes), strict=True):
        check_shape(caller, "a state", part, like.shape)
        if part.dtype not in (jnp.float32, jnp.float64):
            raise TypeError(f"{caller} needs a float32 or float64 state, but got {describe(part)}.")


def check_rate(caller: str, **rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate <= 1:
            raise ValueError(f"{caller} needs {name} between 0 and 1, but got {rate}.")
