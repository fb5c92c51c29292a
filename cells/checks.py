"""Argument checks whose errors name the function that was called, what came and what was needed.

A check raises `Unmet`, and the public function around it, under `@naming_errors`, adds its name.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from cells.hints import about_call

P = ParamSpec("P")
R = TypeVar("R")


class Unmet(Exception):
    """A need that an argument does not meet. It reaches the user as an error of type `kind`."""

    def __init__(self, needed: str, got: object, kind: type[Exception] = ValueError) -> None:
        super().__init__(f"needs {needed}, but got {got}.")
        self.kind = kind

    def named(self, caller: str) -> Exception:
        return self.kind(f"{caller} {self}")


def naming_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Turn a failed check inside `function` into a built-in error that starts with its name.

    A method goes by its object's own class: `GRU.step`, and plain `GRU` for a call or construction.
    A call that does not fit its signature is told what was probably meant.
    """
    name, code = function.__name__, function.__code__
    is_method = code.co_argcount and code.co_varnames[0] in ("self", "cls")

    def caller(args: tuple[Any, ...]) -> str:
        if not is_method:
            return name
        owner = (args[0] if isinstance(args[0], type) else type(args[0])).__name__
        return owner if name.startswith("__") else f"{owner}.{name}"

    @functools.wraps(function)
    def named(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Unmet as unmet:
            raise unmet.named(caller(args)) from None
        except TypeError:
            if complaint := about_call(function, args, kwargs):
                raise TypeError(f"{caller(args)} {complaint}") from None
            raise

    return named


def describe(value: Any) -> str:
    """An array as `float32[2, 3]`, and anything else as its repr."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value)


def outline(tree: PyTree) -> str:
    """A tree with each leaf described."""
    return str(jax.tree.map(describe, tree)).replace("'", "")


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_key(value: object) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_count(name: str, value: int, least: int = 1, most: int | None = None) -> None:
    """An integer within bounds. A symbolic bound is known only later, so it is not checked."""
    if most is not None and jax.export.is_symbolic_dim(most):
        most = None
    if not is_integer(value) or value < least or (most is not None and value > most):
        bounds = f"≥ {least}" if most is None else f"in {least}..{most}"
        raise Unmet(f"{name} to be an integer {bounds}", repr(value))


def check_rate(name: str, rate: float) -> None:
    if not 0 <= rate <= 1:
        raise Unmet(f"{name} between 0 and 1", rate)


def refuse_tuple(name: str, x: object) -> None:
    """`(outputs, state)`, `(h, c)` or a `Padded` would else be stacked into one array."""
    if isinstance(x, tuple) and any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(x)):
        kind, parts = type(x).__name__, ", ".join(map(describe, jax.tree.leaves(x)))
        advice = "pass its .values, and its lengths apart" if "Padded" in kind else "unpack it"
        advice = "pass the padded batch and lengths=" if kind == "PackedSequence" else advice
        raise Unmet(f"{name} to be one array", f"a {kind} of {parts}; {advice}", TypeError)


def as_floating(name: str, value: Any) -> Array:
    refuse_tuple(name, value)
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise Unmet(f"{name} to be floating", describe(array), TypeError)
    return array


def check_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise Unmet(f"{name} of shape {list(shape)}", describe(array))


def check_state(state: PyTree, like: PyTree) -> None:
    """`state` must be float32 or wider, and have the structure and shapes of `like`."""
    if jax.tree.structure(state) != jax.tree.structure(like):  # type: ignore[operator]
        raise Unmet(f"a state like {outline(like)}", outline(state))
    for part, needed in zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True):
        check_shape("a state", part, needed.shape)
        if part.dtype not in (jnp.float32, jnp.float64):
            raise Unmet("a float32 or float64 state", describe(part), TypeError)
