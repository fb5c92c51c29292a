"""Where the kernels expect the fields of XLA's C interface, and the check that jaxlib agrees."""

import re
from pathlib import Path

import jax

VERSION = 0, 3  # The one that the kernels speak. XLA refuses them if it no longer does.

# Offsets in 64-bit words, by the names of jaxlib's `c_api.h` without their `XLA_FFI_`.
OFFSETS: dict[str, dict[str, float]] = {
    "CallFrame": {"extension_start": 1, "api": 2, "ctx": 3, "args": 5, "rets": 10},
    "Args": {"args": 4},
    "Rets": {"rets": 4},
    "Buffer": {"data": 3, "rank": 4, "dims": 5},
    "Api": {"ThreadPool_Schedule": 17, "ThreadPool_NumThreads": 18},
    "ThreadPool_Schedule_Args": {"ctx": 2, "task": 3, "data": 4},
    "ThreadPool_NumThreads_Args": {"ctx": 2, "num_threads": 3},
    "Metadata_Extension": {"metadata": 3},
    "Metadata": {"api_version": 1, "traits": 4},
    "Api_Version": {"major_version": 2, "minor_version": 2.5},
}


def offset(structure: str, field: str) -> int:
    return int(OFFSETS[structure][field])


def header() -> Path:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


def mismatch() -> str | None:
    """Why the kernels cannot trust their offsets, if they cannot."""
    try:
        found = _offsets(header().read_text(encoding="utf-8"))
    except OSError as error:
        return f"the CPU kernel cannot check jaxlib's FFI layout ({error})"
    for structure, fields in OFFSETS.items():
        for field, words in fields.items():
            if found.get(structure, {}).get(field) != 8 * words:
                return (
                    f"the CPU kernel does not know this jaxlib's FFI layout of {structure}.{field}"
                )
    return None


def _offsets(source: str) -> dict[str, dict[str, int]]:
    """Each structure's fields, in bytes. Enumerations and `int`s take four, and are so aligned."""
    source = re.sub(r"//.*|XLA_FFI_", "", source)
    source = re.sub(r"_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", source)
    sizes, offsets = dict.fromkeys(["size_t", "int64_t", "uint64_t"], 8), {}
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", source, re.DOTALL):
        end, fields = 0, {}
        for kind, field in re.findall(r"(\w+\**) +(\w+);", body):
            size = 8 if "*" in kind else sizes.get(kind, 4)
            fields[field] = end + -end % min(size, 8)
            end = fields[field] + size
        sizes[name], offsets[name] = end + -end % 8, fields
    return offsets
