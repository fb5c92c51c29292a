"""An ONNX model that computes what a recurrent layer does."""

from typing import Any

import numpy as np

from cells.checks import naming_errors
from nnlib.interop import gates
from nnlib.interop.extras import import_extra
from nnlib.interop.gates import Foreign, Portable
from nnlib.layers.recurrent import GRU, RNN

# Old enough for most runtimes, and new enough for everything used here.
_OPSET, _IR_VERSION = 14, 7
_SWAP = [1, 0, 2]


@naming_errors
def to_onnx(layer: Portable, *, lengths: bool = False, state: bool = False) -> Any:
    """A `ModelProto` from `x` to `outputs`, `h` and an LSTM's `c`, all shaped as the layer's are.

    `lengths` adds the int32 input `lengths`, and `state` adds `initial_h` and an LSTM's
    `initial_c`. Batch and time are of any size. The nodes are time-major, with transposes around
    them where needed, because ONNX Runtime runs no other layout.
    """
    kind, parts = gates.export_layer(layer, gates.ONNX, ["projection"])
    graph = _Graph(parts[0].input.dtype)
    axes = ["time", "batch"] if layer.time_major else ["batch", "time"]
    ways, width = layer.directions, layer.directions * layer.hidden_size
    state_shape = ["batch", len(parts), layer.hidden_size]
    memories = "hc" if kind == "LSTM" else "h"

    x = graph.input("x", [*axes, layer.input_size])
    x = x if layer.time_major else graph.apply("Transpose", x, perm=_SWAP)
    steps = graph.input("lengths", ["batch"], np.int32) if lengths else ""
    given = {name: graph.input(f"initial_{name}", state_shape) for name in memories if state}
    initial = [graph.apply("Transpose", each, perm=_SWAP) for each in given.values()]

    finals = []
    for index in range(layer.layers):
        start, stop = index * ways, (index + 1) * ways
        w, r, b, peephole = _store_weights(graph, parts[start:stop])
        bounds = [graph.store([each]) for each in (start, stop, 0) if state]
        h, c, *_ = [graph.apply("Slice", each, *bounds) for each in initial] + ["", ""]
        inputs = [x, w, r, b, steps, h] + ([c, peephole] if kind == "LSTM" else [])
        y, *final = graph.add(
            kind, inputs, 1 + len(memories), name=f"layer_{index}", **_attributes(layer)
        )
        finals.append(final)
        y = graph.apply("Transpose", y, perm=[0, 2, 1, 3])
        x = graph.apply("Reshape", y, graph.store([0, 0, width]))

    x = x if layer.time_major else graph.apply("Transpose", x, perm=_SWAP)
    graph.output("outputs", x, [*axes, width])
    for name, pieces in zip(memories, zip(*finals, strict=True), strict=True):
        result = graph.apply("Transpose", graph.apply("Concat", *pieces, axis=0), perm=_SWAP)
        if lengths:
            # ONNX does not say what an empty sequence gives. Ours gives the initial state.
            empty = graph.apply("Equal", steps, graph.store(0, np.int32))
            empty = graph.apply("Unsqueeze", empty, graph.store([1, 2]))
            result = graph.apply(
                "Where", empty, given.get(name) or graph.store(0, graph.dtype), result
            )
        graph.output(name, result, state_shape)
    return graph.model(kind)


def _attributes(layer: Portable) -> dict[str, Any]:
    one_way = "reverse" if layer.reverse else "forward"
    attributes: dict[str, Any] = {
        "hidden_size": layer.hidden_size,
        "direction": "bidirectional" if layer.bidirectional else one_way,
    }
    if isinstance(layer, GRU):
        attributes["linear_before_reset"] = int(layer.reset_after)
    if isinstance(layer, RNN):
        attributes["activations"] = [layer.activation.capitalize()] * layer.directions
    return attributes


def _store_weights(graph: "_Graph", directions: list[Foreign]) -> list[str]:
    """The names of W, R, B and P, or "" for one that is absent."""
    rows = [(d.input.T, d.recurrent.T, np.ravel(d.biases), d.peephole) for d in directions]
    return [
        "" if arrays[0] is None else graph.store(arrays, graph.dtype)
        for arrays in zip(*rows, strict=True)
    ]


class _Graph:
    """Collects a graph's parts and names its values."""

    def __init__(self, dtype: Any) -> None:
        self.onnx, self.dtype = import_extra("onnx"), dtype
        self.proto = self.onnx.GraphProto()

    def input(self, name: str, shape: list[Any], dtype: Any = None) -> str:
        self.proto.input.append(self._declare(name, shape, dtype or self.dtype))
        return name

    def output(self, name: str, value: str, shape: list[Any]) -> None:
        self.proto.node.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self.proto.output.append(self._declare(name, shape, self.dtype))

    def store(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"stored_{len(self.proto.initializer)}"
        tensor = self.onnx.numpy_helper.from_array(np.asarray(value, dtype), name)
        self.proto.initializer.append(tensor)
        return name

    def add(self, operator: str, inputs: list[str], results: int, **attributes: Any) -> list[str]:
        outputs = [f"{operator}_{len(self.proto.node)}_{index}" for index in range(results)]
        self.proto.node.append(self.onnx.helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def apply(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.add(operator, list(inputs), 1, **attributes)[0]

    def model(self, name: str) -> Any:
        self.proto.name = name
        opsets = [self.onnx.helper.make_opsetid("", _OPSET)]
        return self.onnx.helper.make_model(
            self.proto, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="nnlib"
        )

    def _declare(self, name: str, shape: list[Any], dtype: Any) -> Any:
        element = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.onnx.helper.make_tensor_value_info(name, element, shape)
