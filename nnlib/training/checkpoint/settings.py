"""The static fields of a layer or another dataclass, as JSON."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from cells import Cell
from cells.step import Gates
from nnlib.training.paths import Node

Setting = Any  # As JSON. A JSON object holds bytes, or marks code, which a file cannot hold.

# These change only training or speed. Any other setting may change what a model computes.
MAY_DIFFER = frozenset({"dropout", "recurrent_dropout", "remat", "sparse"})


def encode(node: Node) -> dict[str, Setting]:
    """Every setting, even at its default, so that a file keeps its meaning if a default changes."""
    return {field.name: as_json(getattr(node.value, field.name)) for field in fields(node)}


def fields(node: Node) -> list[dataclasses.Field]:
    """The fields of a dataclass that are not among its children as a pytree."""
    if node.keys is None or not dataclasses.is_dataclass(node.value):
        return []
    every = [field for field in dataclasses.fields(node.value) if hasattr(node.value, field.name)]
    if not set(node.keys) <= {field.name for field in every}:
        return []  # It flattens in a way of its own, so there is no telling.
    return [field for field in every if field.name not in node.keys]


def differences(stored: dict[str, Setting], like: Node, *, complete: bool) -> Iterator[str]:
    """A message for each setting that must match and does not.

    `complete` says that the file holds every setting that its class then had. One that it lacks
    was added later, and counts as its default.
    """
    for field in fields(like):
        if not field.metadata.get("must_match", field.name not in MAY_DIFFER):
            continue
        if field.name in stored:
            found = stored[field.name]
        elif complete and field.default is not dataclasses.MISSING:
            found = as_json(field.default)
        else:
            continue
        wanted, where = as_json(getattr(like.value, field.name)), f"{like.path}/{field.name}"
        if _is_cell(found) and _is_cell(wanted):
            if not _same_cell(found, wanted):
                yield f"its {where} has other equations"
        elif found != wanted and repr(found) != repr(wanted):  # NaN equals itself only as text.
            yield f"its {where} is {found!r:.60}, not {wanted!r:.60}"


def as_json(value: object) -> Setting:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is bytes:
        return {"kind": "bytes", "hex": value.hex()}
    if type(value) is tuple:
        return list(map(as_json, value))
    return _describe_cell(value) if isinstance(value, Cell) else {"kind": "code"}


def from_json(setting: Setting) -> object:
    if isinstance(setting, dict):
        return bytes.fromhex(setting["hex"])
    return tuple(map(from_json, setting)) if isinstance(setting, list) else setting


def holds_code(setting: Setting) -> bool:
    if isinstance(setting, dict):
        return setting.get("kind") != "bytes"
    return isinstance(setting, list) and any(map(holds_code, setting))


class _FixedGates(Gates):
    """Gates of given values, whatever a cell would have them read."""

    def __init__(self, values: list[jax.Array]) -> None:
        self.h, self.peephole, self._values = values[0], values[:3], values

    def __call__(self, j: int, **_: object) -> jax.Array:
        return self._values[j]


def _describe_cell(cell: Cell) -> Setting:
    """Its wiring and its results on fixed numbers. Renaming or rewriting it changes neither."""

    def probe(argument: int, *, positive: bool = False) -> jax.Array:
        values = np.sin(np.arange(1, 7) * (argument + 1.0)).reshape(2, 3).astype(np.float32)
        return jax.numpy.asarray(np.abs(values) if positive else values)

    initial, structure = jax.tree.flatten(cell.initial)
    memory = jax.tree.unflatten(structure, map(probe, range(len(initial))))
    gates = [
        probe(argument, positive=activation not in ("tanh", None))
        for argument, activation in enumerate(cell.gates, len(initial))
    ]
    names = sorted(dict(cell.parameters))
    parameters = {name: probe(n) for n, name in enumerate(names, len(initial) + len(gates))}
    with jax.debug_nans(False), jax.debug_infs(False):
        results = jax.tree.leaves(cell.run(cell.update, memory, _FixedGates(gates), parameters))
    wiring = {name: getattr(cell, name) for name in ("gates", "inputs", "recurrent", "initial")}
    return {
        "kind": "cell",
        "wiring": {name: as_json(value) for name, value in wiring.items()},
        "probe": np.asarray(results, np.float64).ravel().tolist(),
    }


def _is_cell(setting: Setting) -> bool:
    return isinstance(setting, dict) and setting.get("kind") == "cell"


def _same_cell(stored: Setting, given: Setting) -> bool:
    # Devices round differently.
    return stored["wiring"].items() <= given["wiring"].items() and np.allclose(
        stored["probe"], given["probe"], rtol=1e-3, atol=1e-4, equal_nan=True
    )
