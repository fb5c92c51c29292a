"""Building an ONNX graph, node by node."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from nnlib.interop.extras import import_extra
from nnlib.interop.onnx_graph import subgraphs

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

Dimensions = Sequence[int | str | None]


def widened(dtype: DTypeLike) -> np.dtype:
    """Half precision becomes float32, because runtimes have few operators for it on a CPU."""
    return np.dtype(np.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype)


def element_type(dtype: DTypeLike) -> int:
    return import_extra("onnx").helper.np_dtype_to_tensor_dtype(widened(dtype))


class Graph:
    """Collects a graph's parts and names its values. Equal nodes are made once."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        """A graph with an `outer` one is a branch or a loop's body, and sees the outer values."""
        self._onnx = import_extra("onnx")
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()
        self._stored: dict[object, tuple[str, ArrayLike]] = outer._stored if outer else {}
        self._nodes: dict[bytes, NodeProto] = {}
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []

    def input(self, name: str | None, dtype: DTypeLike, shape: Dimensions) -> str:
        self._inputs.append(self._declare(name, dtype, shape))
        return self._inputs[-1].name

    def output(self, name: str | None, value: str, dtype: DTypeLike, shape: Dimensions) -> None:
        self._outputs.append(declared := self._declare(name, dtype, shape))
        node = self._onnx.helper.make_node("Identity", [value], [declared.name])
        self._nodes[node.SerializeToString()] = node

    def store(self, array: ArrayLike) -> str:
        """The name of a constant. It is read, and kept in the model, only if a node uses it."""
        key: object = id(array)
        if isinstance(array, np.ndarray | np.generic) and array.size <= 16:
            key = array.dtype, array.shape, array.tobytes()
        return self._stored.setdefault(key, (self._fresh("stored"), array))[0]

    def integers(self, *values: int) -> str:
        return self.store(np.array(values, np.int64))

    def add(
        self, operator: str, inputs: Sequence[str], results: int, **attributes: object
    ) -> list[str]:
        node = self._onnx.helper.make_node(operator, inputs, [""] * results, **attributes)
        if self._nodes.setdefault(key := node.SerializeToString(), node) is node:
            node.output[:] = [self._fresh(operator) for _ in range(results)]
        return list(self._nodes[key].output)

    def apply(self, operator: str, *inputs: str, **attributes: object) -> str:
        return self.add(operator, inputs, 1, **attributes)[0]

    def finish(self, name: str) -> "GraphProto":
        """The graph, without the nodes that no output needs."""
        needed, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes.values()):
            if needed.intersection(node.output):
                needed.update(_names_read_by(node))
                nodes.append(node)
        return self._onnx.helper.make_graph(nodes[::-1], name, self._inputs, self._outputs)

    def model(self, name: str, opset: int) -> "ModelProto":
        helper = self._onnx.helper
        model = helper.make_model_gen_version(
            self.finish(name), opset_imports=[helper.make_opsetid("", opset)], producer_name="nnlib"
        )
        read = {each for node in model.graph.node for each in _names_read_by(node)}
        for each, array in self._stored.values():
            if each in read:
                array = np.asarray(array)
                array = array.astype(widened(array.dtype), copy=False)
                model.graph.initializer.append(self._onnx.numpy_helper.from_array(array, each))
        return model

    def _fresh(self, stem: str) -> str:
        # No parameter's name has a slash, so these cannot clash with an input's.
        return f"{stem}/{next(self._numbers)}"

    def _declare(self, name: str | None, dtype: DTypeLike, shape: Dimensions) -> "ValueInfoProto":
        name = name or self._fresh("value")
        return self._onnx.helper.make_tensor_value_info(name, element_type(dtype), shape)


def _names_read_by(node: "NodeProto") -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from _names_read_by(inner)
