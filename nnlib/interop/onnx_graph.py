"""Finding the nodes of an ONNX model, and the values that are stored in it."""

import os
from collections import ChainMap
from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import Any

import numpy as np


def import_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise ImportError("ONNX models need the onnx package: pip install onnx") from error
    return onnx


def read_model(source: Any) -> Any:
    """A `ModelProto` with its functions inlined, from one, its bytes or its path."""
    onnx = import_onnx()
    from google.protobuf.message import DecodeError
    from onnx.inliner import inline_local_functions

    try:
        if isinstance(source, str | os.PathLike):
            source = onnx.load(source)
        elif isinstance(source, bytes):
            source = onnx.load_from_string(source)
    except DecodeError as error:
        raise ValueError(f"from_onnx got something that is not an ONNX model: {error}") from error
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(
            f"from_onnx needs a ModelProto, its bytes or a path, but got {type(source).__name__}."
        )
    return inline_local_functions(source) if source.functions else source


class Scope:
    """The values that one graph's nodes can see. Exporters often compute weights from others."""

    def __init__(self, graph: Any, opsets: dict[str, int], outer: "Scope | None" = None) -> None:
        self.graph, self.opsets = graph, opsets
        self.definitions: ChainMap[str, Any] = ChainMap(
            {name: node for node in graph.node for name in node.output if name},
            {tensor.name: tensor for tensor in graph.initializer},
            {value.name: None for value in graph.input},
            outer.definitions if outer else {},
        )

    def walk(self) -> Iterator[tuple[Any, "Scope"]]:
        """Every node with its scope, in order, those in branches and loops too."""
        for node in self.graph.node:
            yield node, self
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from Scope(attribute.g, self.opsets, self).walk()

    def constant(self, name: str) -> np.ndarray | None:
        """The value of `name`, or None if it depends on the model's inputs."""
        needs: dict[str, list[str]] = {}
        pending = [name]
        while pending:
            each = pending.pop()
            definition = self.definitions.get(each)
            if definition is None or _varies(definition):
                return None
            if each not in needs:
                needs[each] = list(filter(None, getattr(definition, "input", [])))
                pending += needs[each]
        values: dict[str, np.ndarray] = {}
        for each in TopologicalSorter(needs).static_order():
            values[each] = self._evaluate(each, {need: values[need] for need in needs[each]})
        return values[name]

    def before_broadcast(self, name: str) -> str:
        """The value that `name` repeats over the batch, or `name` itself."""
        definition: Any = self.definitions.get(name)
        if getattr(definition, "op_type", None) in ("Expand", "Tile", "Identity", "Slice"):
            return self.before_broadcast(definition.input[0])
        return name

    def _evaluate(self, name: str, inputs: dict[str, np.ndarray]) -> np.ndarray:
        onnx, definition = import_onnx(), self.definitions[name]
        if isinstance(definition, onnx.TensorProto):
            if definition.data_location == onnx.TensorProto.EXTERNAL:
                raise ValueError(f"from_onnx needs the model's path: {name!r} is in another file.")
            return onnx.numpy_helper.to_array(definition)
        from onnx.reference import ReferenceEvaluator

        results: Any = ReferenceEvaluator(definition, opsets=self.opsets).run([name], inputs)
        return results[0]


def _varies(definition: Any) -> bool:
    """Whether a node is random, or has a branch or loop, which can read the model's inputs."""
    return getattr(definition, "op_type", "").startswith("Random") or any(
        attribute.HasField("g") for attribute in getattr(definition, "attribute", [])
    )
