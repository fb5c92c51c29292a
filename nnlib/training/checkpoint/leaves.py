"""A leaf as an entry and, if it has one, a tensor; and back."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from cells.checks import Unmet, is_key
from nnlib.training.checkpoint.versions import Entry, too_new

# Written as text, because JSON has no complex numbers, and its readers round the others.
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "bool": lambda text: text == "True",
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
}


def encode(name: str, value: object) -> tuple[Entry, np.ndarray | None]:
    entry: Entry
    if type(value) in (bool, int, float, complex):
        return {"kind": type(value).__name__, "value": repr(value)}, None
    if type(value) in (str, np.str_):
        return {"kind": "str", "value": value}, None
    if type(value) is bytes:
        entry, value = {"kind": "bytes"}, np.frombuffer(value, np.uint8)
    elif isinstance(value, jax.Array):
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise Unmet(
                "whole arrays, as jax.experimental.multihost_utils.process_allgather makes",
                f"{name}, part of which is in another process",
            )
        if is_key(value):
            entry = {"kind": "key", "impl": str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
        else:
            entry = {"kind": "jax", "weak": value.weak_type}
    elif isinstance(value, np.ma.MaskedArray):
        raise Unmet("a masked array's data and mask as two arrays", f"one at {name}", TypeError)
    elif isinstance(value, np.ndarray | np.generic) and _is_numeric(value.dtype):
        entry = {"kind": "numpy" if isinstance(value, np.ndarray) else "scalar"}
    else:
        raise Unmet(
            "numeric arrays, PRNG keys, numbers, strings and bytes as leaves",
            f"{value!r:.60} at {name or 'the root'}",
            TypeError,
        )
    array = np.asarray(value)
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return entry | {"dtype": array.dtype.name, "shape": array.shape}, array


def decode(name: str, entry: Entry, array: np.ndarray | None) -> PyTree:
    """The leaf as it was saved, except that a JAX array takes no device memory until `place`."""
    kind = entry["kind"]
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](entry["value"])
    if array is None or kind not in ("jax", "numpy", "scalar", "key", "bytes"):
        raise too_new(f"a value of kind {kind!r:.40} at {name}")
    if kind == "key":
        return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["impl"])
    if kind == "bytes":
        return array.tobytes()
    return array[()] if kind == "scalar" else array


def place(name: str, entry: Entry, value: PyTree, like: object = None) -> PyTree:
    """Turn a saved JAX array back into one, and spread it over devices as `like` is."""
    if entry["kind"] == "jax":
        if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
            raise Unmet("jax_enable_x64 to be on for 64-bit arrays", f"{value.dtype} at {name}")
        if entry.get("weak"):
            value = jnp.full(value.shape, value.dtype.type(0).item()).at[...].set(value)
    elif entry["kind"] != "key":
        return value
    sharding = getattr(like, "sharding", None)
    spread = isinstance(sharding, jax.NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.Mesh
    )
    return jax.device_put(value, sharding if spread else None)


def fits(value: PyTree, like: PyTree, *, check_dtype: bool) -> bool:
    """Whether a decoded value may take the place of the leaf `like`."""
    for text in str, bytes:
        if isinstance(value, text) or isinstance(like, text):
            return isinstance(value, text) and isinstance(like, text)
    if getattr(value, "shape", ()) != getattr(like, "shape", ()):
        return False
    if not check_dtype or not (hasattr(value, "dtype") or hasattr(like, "dtype")):
        return True
    if hasattr(value, "dtype") and hasattr(like, "dtype"):
        return value.dtype.name == like.dtype.name
    # A Python number stands for the array that jit makes of it.
    return jax.eval_shape(lambda: value).dtype == jax.eval_shape(lambda x: x, like).dtype


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))
