"""The checks on shapes, settings and indices. They read no JAX array's contents."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from cells.checks import Unmet, describe, is_integer, is_key

Shape = tuple[int, ...]
# Checks one Python or NumPy argument, given its name and all of the call's arguments.
Rule = Callable[[str, dict[str, Any]], None]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def is_size(value: Any, least: int = 0) -> bool:
    return jax.export.is_symbolic_dim(value) or (is_integer(value) and value >= least)


def check_sizes(name: str, sizes: Any, least: int = 0) -> Shape:
    """`sizes`, an integer or a sequence of them, as a tuple."""
    if not all(is_size(size, least) for size in as_tuple(sizes)):
        raise Unmet(f"{name} to hold integers ≥ {least}", repr(sizes))
    return as_tuple(sizes)


def check_order(order: str) -> None:
    if order not in ("C", "F"):
        raise Unmet("order to be 'C' or 'F'", repr(order))


def check_floating(dtype: DTypeLike | None) -> np.dtype:
    """`dtype` as JAX will store it, where None is the default float."""
    dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise Unmet("a floating dtype", dtype, TypeError)
    return dtype


def check_key(key: Any) -> None:
    if not is_key(key) and getattr(key, "dtype", None) != np.uint32:
        raise Unmet("a PRNG key as its first argument", describe(key), TypeError)


def is_axis(axis: Any, shape: Shape) -> bool:
    return is_integer(axis) and -len(shape) <= axis < len(shape)


def check_axis(axis: int, shape: Shape) -> int:
    """`axis` counted from the end, so that it survives added batch axes."""
    if not is_axis(axis, shape):
        raise Unmet(f"an axis of an array of shape {shape}", f"axis {axis!r}")
    return axis % len(shape) - len(shape)


def check_axes(axis: Any, shape: Shape) -> tuple[int, ...]:
    """One axis, several or None (for all), as a tuple of axes counted from the end."""
    given = range(len(shape)) if axis is None else as_tuple(axis)
    axes = tuple(check_axis(each, shape) for each in given)
    if len(set(axes)) < len(axes):
        raise Unmet(f"distinct axes of an array of shape {shape}", f"axis {axis}")
    return axes


def check_broadcast(what: str, *shapes: Shape) -> Shape:
    """The joint shape."""
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise Unmet(f"{what} to broadcast", " and ".join(map(str, shapes))) from None


def check_fits(shape: Shape, **settings: Any) -> None:
    """Refuse settings that would enlarge `shape`."""
    for name, value in settings.items():
        if check_broadcast(f"{name} and the result", np.shape(value), shape) != shape:
            raise Unmet(f"{name} to broadcast to {shape}", f"shape {np.shape(value)}")


def check_shapes(arguments: Iterable[tuple[str, Shape, str]]) -> Shape:
    """Match each (name, shape, pattern), and return the joint batch shape.

    Patterns are jaxtyping's. Axes of one name must be equal, `_` is any one axis, `...` is any
    number of axes, and `*#batch` is any number of axes that broadcast between the arguments.
    """
    sizes: dict[str, tuple[int, str]] = {}
    batches: dict[str, Shape] = {}
    for name, shape, pattern in arguments:
        axes, core = pattern.split(), list(shape)
        needed = f"{name} of shape [{', '.join(axes).replace('*#batch', '...')}]"
        for start, axis in enumerate(axes):
            if axis in ("...", "*#batch"):
                stop = max(start, start + len(shape) - len(axes) + 1)
                if axis == "*#batch":
                    batches[f"{name} {shape}"] = shape[start:stop]
                del axes[start], core[start:stop]
                break
        if len(core) != len(axes):
            raise Unmet(needed if pattern else f"{name} to be a scalar", f"shape {shape}")
        for axis, size in zip(axes, core, strict=True):
            known, source = sizes.setdefault(axis, (size, f"{name} {shape}"))
            if size != known and axis != "_":
                raise Unmet(f"{needed} with {axis} = {known} as in {source}", f"shape {shape}")
    return check_broadcast(f"the batch axes of {' and '.join(batches)}", *batches.values())


def within(bounds: str, holds: Callable[[Any], Any]) -> Rule:
    """The rule that every entry of a real setting is within `bounds`."""

    def rule(name: str, arguments: dict[str, Any]) -> None:
        verdict = holds(arguments[name])
        if verdict is not True and not np.all(verdict):
            raise Unmet(bounds.format(name), arguments[name])

    return rule


probability = within("0 ≤ {} ≤ 1", lambda value: (value >= 0) & (value <= 1))
non_negative = within("{} ≥ 0", lambda value: value >= 0)
positive = within("{} > 0", lambda value: value > 0)


def check_range(name: str, index: Any, size: int) -> None:
    """Refuse a Python or NumPy index outside 0..size-1. Other types are refused when traced."""
    if type(index) is int:
        extremes = [index]
    elif (index := np.asarray(index)).dtype.kind in "iu" and index.size:
        extremes = [index.min(), index.max()]
    else:
        return
    for extreme in extremes:
        # A symbolic size is known only when the program runs, where a bad index gives NaN.
        if extreme < 0 or (is_integer(size) and extreme >= size):
            raise Unmet(f"0 ≤ {name} < {size}", extreme, IndexError)


def indexes(array: str, axis: int | str) -> Rule:
    """The rule for an index into an argument's axis, which is a number or an argument's name."""

    def rule(name: str, arguments: dict[str, Any]) -> None:
        shape = np.shape(arguments[array])
        along = arguments[axis] if isinstance(axis, str) else axis
        if is_axis(along, shape):  # If not, tracing will say so.
            check_range(name, arguments[name], shape[along])

    return rule


def non_empty_set(name: str, arguments: dict[str, Any]) -> None:
    """The rule for a set of positions on the last axis of `x`."""
    indexes("x", -1)(name, arguments)
    members = np.asarray(arguments[name])
    if members.dtype == bool and members.ndim and not members.any(-1).all():
        raise Unmet(f"{name} to be a non-empty set", "a mask that is all False for some vector")
