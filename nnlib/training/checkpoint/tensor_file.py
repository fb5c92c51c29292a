"""The safetensors layout: the header's length, a header of JSON, and each tensor's bytes.

The safetensors library would copy each tensor twice more on its way to JAX.
"""

import io
import json
import os
from typing import NamedTuple

import numpy as np

from cells.checks import Unmet

MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors itself.
_ALIGNMENT = 64  # On a CPU, JAX takes memory that is so aligned without copying it.
_DTYPES = {"bool": "BOOL", "bfloat16": "BF16"} | {
    f"{name}{bits}": f"{name[0].upper()}{bits}"
    for name in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
    if (name, bits) != ("float", 8)
}


class Damaged(Exception):
    """What is wrong with a file's contents."""


class Extent(NamedTuple):
    """A tensor's type as the header spells it, and its place in the file."""

    dtype: str
    shape: list[int]
    start: int
    size: int


def as_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def stored_type(array: np.ndarray) -> tuple[str, list[int]]:
    """A dtype that safetensors lacks is stored as its bytes."""
    name = array.dtype.name
    return (_DTYPES[name], list(array.shape)) if name in _DTYPES else ("U8", [array.nbytes])


def chunks(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> list[bytes | memoryview]:
    """The file's bytes, which share the tensors' memory."""
    # With the widest first, each tensor is aligned for readers that map the file.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        dtype, shape = stored_type(tensors[name])
        start, end = end, end + tensors[name].nbytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        needed = f"a tree whose names and strings take at most {MAX_HEADER_BYTES:,} bytes"
        raise Unmet(needed, f"{len(text):,}")
    return [len(text).to_bytes(8, "little"), text, *(as_bytes(tensors[name]) for name in names)]


def read_header(file: io.BufferedReader) -> tuple[dict[str, str], dict[str, Extent]]:
    """The metadata, and the tensors, which are found to fill the rest of the file exactly."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise Damaged(f"it does not begin with a header of at most {MAX_HEADER_BYTES:,} bytes")
    header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    extents, position = {}, 0
    for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = tensor["data_offsets"]
        if not position == start <= end:
            raise Damaged(f"{name} does not follow the tensor before it")
        extents[name] = Extent(tensor["dtype"], tensor["shape"], 8 + length + start, end - start)
        position = end
    if 8 + length + position != size:
        raise Damaged(f"it has {size:,} bytes, and its header says {8 + length + position:,}")
    return metadata, extents


def read_bytes(file: io.BufferedReader, extent: Extent) -> np.ndarray:
    memory = np.empty(extent.size + _ALIGNMENT, np.uint8)
    data = memory[-memory.ctypes.data % _ALIGNMENT :][: extent.size]
    file.seek(extent.start)
    if file.readinto(data.data) != extent.size:
        raise Damaged("it was cut short while it was read")
    return data
