"""Named values to the bytes of a checkpoint, and back. docs/checkpoints.md specifies the format.

Every later release must read what this one writes: add a version, never change one.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cells.checks import is_key

VERSION = "1"

# Any other dtype is stored as its bytes.
_SAFETENSORS_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_NUMBERS: dict[str, Any] = {
    "bool": lambda text: text == "True",
    "int": int,
    "float": float,
    "complex": complex,
}


def encode(values: dict[str, Any]) -> bytes:
    import safetensors.numpy

    entries, tensors = {}, {}
    for name, value in values.items():
        if type(value) in (bool, int, float, complex):
            entries[name] = {"kind": type(value).__name__, "value": repr(value)}
        else:
            entries[name], tensors[name] = _encode_array(name, value)
    leaves = json.dumps(entries)
    checksum = _checksum(leaves, (_bytes(tensors[name]) for name in sorted(tensors)))
    metadata = {"format": "nnlib", "version": VERSION, "leaves": leaves, "sha256": checksum}
    return safetensors.numpy.save(tensors, metadata)


def decode(data: bytes, source: str) -> dict[str, "Saved"]:
    import safetensors

    try:
        tensors = {name: tensor["data"] for name, tensor in safetensors.deserialize(data)}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{source} is damaged, or is not a checkpoint: {error}") from None
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if metadata.get("format") != "nnlib":
        raise ValueError(f"{source} is a safetensors file, but not one that nnlib.save wrote.")
    if metadata.get("version") != VERSION:
        raise ValueError(
            f"{source} has format version {metadata.get('version')}, but this nnlib reads "
            f"version {VERSION}. A newer nnlib wrote it, or it is damaged."
        )
    leaves = metadata.get("leaves", "")
    if metadata.get("sha256") == _checksum(leaves, (tensors[name] for name in sorted(tensors))):
        entries = json.loads(leaves)
        if tensors.keys() == {name for name, entry in entries.items() if "shape" in entry}:
            return {name: Saved(entry, tensors.get(name)) for name, entry in entries.items()}
    raise ValueError(f"{source} is damaged: its contents do not match its checksum.")


class Saved:
    """One value of a file, which takes no device memory until it is asked for."""

    def __init__(self, entry: dict[str, Any], data: Any) -> None:
        self._entry, self._data = entry, data

    def value(self) -> Any:
        """The value as it was saved, except that a JAX array is still a NumPy array."""
        entry, kind = self._entry, self._entry["kind"]
        if kind in _NUMBERS:
            return _NUMBERS[kind](entry["value"])
        array = np.frombuffer(self._data, jnp.dtype(entry["dtype"])).reshape(entry["shape"])
        if kind == "key":
            return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["impl"])
        return array[()] if kind == "scalar" else array

    @property
    def is_jax_array(self) -> bool:
        return self._entry["kind"] == "jax"

    @property
    def weak_type(self) -> bool:
        return self._entry.get("weak", False)


def _encode_array(name: str, value: Any) -> tuple[dict[str, Any], np.ndarray]:
    entry: dict[str, Any]
    if isinstance(value, jax.Array):
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise ValueError(
                f"save needs whole arrays, but part of {name} is in another process. "
                "Gather it with jax.experimental.multihost_utils.process_allgather."
            )
        if is_key(value):
            entry = {"kind": "key", "impl": str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
        else:
            entry = {"kind": "jax", "weak": value.weak_type}
    elif isinstance(value, np.ndarray | np.generic) and _is_numeric(value.dtype):
        entry = {"kind": "numpy" if isinstance(value, np.ndarray) else "scalar"}
    else:
        raise TypeError(
            "save needs arrays, PRNG keys and Python numbers, "
            f"but {name or 'the whole tree'} is {value!r:.60}."
        )
    array = np.asarray(value)
    array = np.asarray(array, jnp.dtype(array.dtype.name), order="C")  # in native byte order
    entry |= {"dtype": array.dtype.name, "shape": array.shape}
    return entry, array if array.dtype.name in _SAFETENSORS_DTYPES else _bytes(array)


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _checksum(leaves: str, tensors: Iterable[Any]) -> str:
    digest = hashlib.sha256(leaves.encode())
    for tensor in tensors:
        digest.update(tensor)
    return digest.hexdigest()
