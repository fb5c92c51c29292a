"""What each version of the format keeps in a safetensors file, and how it is checked."""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cells.checks import Unmet
from nnlib.training import paths
from nnlib.training.checkpoint import tensor_file
from nnlib.training.checkpoint.tensor_file import Damaged

VERSION = "2"
MAX_NODES, MAX_DEPTH = 1_000_000, 100

Entry = dict[str, Any]  # The JSON that describes one leaf or container.
Entries = dict[str, Entry]  # By path, parents first.
Tensors = dict[str, np.ndarray]


def write(entries: Entries, tensors: Tensors) -> list[bytes | memoryview]:
    sums = {
        name: entries[name] | {"xxh3_128": _xxh3(tensor_file.as_bytes(tensor))}
        for name, tensor in tensors.items()
    }
    tree = json.dumps(entries | sums, separators=(",", ":"))
    metadata = {"format": "nnlib", "version": VERSION, "tree": tree}
    return tensor_file.chunks(metadata | {"xxh3_128": _xxh3(tree.encode())}, tensors)


def read(path: Path, branch: str) -> tuple[str, Entries, Tensors]:
    """The file's version, all its entries, and the checked tensors of at least `branch`."""
    with path.open("rb") as file, reporting_damage(path):
        metadata, extents = tensor_file.read_header(file)
        if metadata.get("format") != "nnlib":
            raise Damaged("it is a safetensors file, but not one that nnlib.save wrote")
        version = metadata["version"]
        if version == "1":
            data = {name: tensor_file.read_bytes(file, extents[name]) for name in sorted(extents)}
            entries = _check_version_1(metadata, data)
        elif version == "2":
            _check_sum("its header", _xxh3(metadata["tree"].encode()), metadata["xxh3_128"])
            entries, data = json.loads(metadata["tree"]), {}
            check_limits(entries)
            for name, extent in extents.items():
                if paths.is_within(name, branch):
                    data[name] = tensor_file.read_bytes(file, extent)
                    _check_sum(name, _xxh3(data[name].data), entries[name]["xxh3_128"])
        else:
            raise too_new(f"format version {version!s:.20} in {path}")
        if extents.keys() != {name for name, entry in entries.items() if "shape" in entry}:
            raise Damaged("its tensors are not those that its header lists")
        tensors = {name: _typed(name, data[name], entries[name], extents[name]) for name in data}
    return version, entries, tensors


def check_limits(names: Collection[str]) -> None:
    check_size(len(names), max((name.count("/") for name in names), default=0))


def check_size(nodes: int, depth: int) -> None:
    if nodes > MAX_NODES:
        raise Unmet(f"a tree of at most {MAX_NODES:,} leaves and containers", "a larger one")
    if depth > MAX_DEPTH:
        raise Unmet(f"a tree nested at most {MAX_DEPTH} deep", "a deeper one")


def too_new(what: str) -> Unmet:
    return Unmet("a file that this release can read", f"{what}, which needs a newer nnlib")


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """A file may hold any JSON, so whatever Python raises about its form is the file's fault."""
    try:
        yield
    except Damaged as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error}.") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error!r:.200}.") from error


def _check_version_1(metadata: dict[str, str], data: Tensors) -> Entries:
    """Version 1 has entries for leaves only, and one checksum for all."""
    digest = hashlib.sha256(metadata["leaves"].encode())
    for tensor in data.values():
        digest.update(tensor.data)
    _check_sum("the file", digest.hexdigest(), metadata["sha256"])
    return json.loads(metadata["leaves"])


def _check_sum(what: str, found: str, stored: str) -> None:
    if found != stored:
        raise Damaged(f"{what} does not match its checksum")


def _typed(name: str, data: np.ndarray, entry: Entry, extent: tensor_file.Extent) -> np.ndarray:
    array = data.view(np.dtype(entry["dtype"])).reshape(entry["shape"])
    if tensor_file.stored_type(array) != (extent.dtype, extent.shape):
        raise Damaged(f"its header gives {name} two types")
    return array


def _xxh3(data: bytes | memoryview) -> str:
    import xxhash

    return xxhash.xxh3_128_hexdigest(data)
