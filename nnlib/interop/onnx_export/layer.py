"""A model of one recurrent layer, with a node for each of its depths and little else."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from nnlib.interop import gates
from nnlib.interop.onnx_export.graph import Graph
from nnlib.interop.onnx_export.recurrent_node import as_onnx_cell, store_weights

if TYPE_CHECKING:
    from onnx import ModelProto

# Old enough for most runtimes, and new enough for everything used here.
_OPSET = 14
_SWAP = [1, 0, 2]
_ADVICE = ". Any function or layer can be exported with example inputs: to_onnx(function, x)"


def export_layer_alone(layer: gates.StandardLayer, lengths: bool, state: bool) -> "ModelProto":
    """The nodes are time-major, because ONNX Runtime runs no other layout."""
    kind, parts = gates.export_layer(layer, gates.ONNX, ["projection"], _ADVICE)
    graph, dtype = Graph(), parts[0].input.dtype
    axes = ["time", "batch"] if layer.time_major else ["batch", "time"]
    ways, width = layer.directions, layer.directions * layer.hidden_size
    state_shape = "batch", len(parts), layer.hidden_size
    memories = "hc" if kind == "LSTM" else "h"
    onnx_cell = as_onnx_cell(layer.cell)
    assert onnx_cell is not None
    attributes = onnx_cell.attributes(layer.hidden_size, ways, layer.reverse)

    x = graph.input("x", dtype, [*axes, layer.input_size])
    x = x if layer.time_major else graph.apply("Transpose", x, perm=_SWAP)
    steps = graph.input("lengths", np.int32, ["batch"]) if lengths else ""
    given = {name: graph.input(f"initial_{name}", dtype, state_shape) for name in memories if state}
    if not state and layer.weights[0].initial is not None:
        batch = graph.apply("Gather", graph.apply("Shape", x), graph.integers(1))
        shape = graph.apply("Concat", batch, graph.integers(1, 1), axis=0)
        for name, learned in zip(memories, jax.tree.leaves(layer.initial_state()), strict=True):
            given[name] = graph.apply("Expand", graph.store(np.asarray(learned, dtype)), shape)
    initial = [graph.apply("Transpose", each, perm=_SWAP) for each in given.values()]

    finals = []
    for index in range(layer.layers):
        start, stop = index * ways, (index + 1) * ways
        w, r, b, peephole = store_weights(graph, parts[start:stop], dtype)
        bounds = [graph.integers(each) for each in (start, stop, 0)]
        h, c, *_ = [graph.apply("Slice", each, *bounds) for each in initial] + ["", ""]
        inputs = [x, w, r, b, steps, h] + ([c, peephole] if kind == "LSTM" else [])
        y, *final = graph.add(kind, inputs, 1 + len(memories), name=f"layer_{index}", **attributes)
        finals.append(final)
        y = graph.apply("Transpose", y, perm=[0, 2, 1, 3])
        x = graph.apply("Reshape", y, graph.integers(0, 0, width))

    x = x if layer.time_major else graph.apply("Transpose", x, perm=_SWAP)
    graph.output("outputs", x, dtype, [*axes, width])
    for name, pieces in zip(memories, zip(*finals, strict=True), strict=True):
        result = graph.apply("Transpose", graph.apply("Concat", *pieces, axis=0), perm=_SWAP)
        if lengths:
            # ONNX does not say what an empty sequence gives. Ours gives the initial state.
            empty = graph.apply("Equal", steps, graph.store(np.int32(0)))
            empty = graph.apply("Unsqueeze", empty, graph.integers(1, 2))
            first = given.get(name) or graph.store(np.zeros((), dtype))
            result = graph.apply("Where", empty, first, result)
        graph.output(name, result, dtype, state_shape)
    return graph.model(kind, _OPSET)
