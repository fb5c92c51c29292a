"""Finding the nodes of an ONNX model, and the constants in it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cells.checks import Unmet
from nnlib.interop.extras import import_extra

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, OperatorSetIdProto

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def read_model(source: "ModelProto | bytes | str | os.PathLike[str]") -> "ModelProto":
    """A `ModelProto` with its functions inlined, from one, its bytes or its path."""
    onnx = import_extra("onnx")
    from google.protobuf.message import DecodeError
    from onnx.inliner import inline_local_functions

    try:
        if isinstance(source, str | os.PathLike):
            model = onnx.load(source)
        else:
            model = onnx.load_from_string(source) if isinstance(source, bytes) else source
    except DecodeError as error:
        raise Unmet("a model", f"something that is not an ONNX model: {error}") from error
    if not isinstance(model, onnx.ModelProto):
        raise Unmet("a ModelProto, its bytes or a path", type(source).__name__, TypeError)
    return inline_local_functions(model) if model.functions else model


def subgraphs(node: "NodeProto") -> list["GraphProto"]:
    """The node's branches, or its loop's body."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


class Variable(NamedTuple):
    """A name, and the scope that defines it. Sibling branches may use the same names."""

    name: str
    scope: "Scope"

    @property
    def node(self) -> "NodeProto | None":
        return self.scope.nodes.get(self.name)

    @property
    def operands(self) -> list["Variable"]:
        if self.node is None or self.name in self.scope.sizes:
            return []
        return [self.scope.find(name) for name in self.node.input if name]


def topological_order(
    last: Variable, needs: Callable[[Variable], Iterable[Variable]]
) -> list[Variable]:
    """`last` and all that it `needs`, each after its own needs. Graphs are too deep to recurse."""
    edges: dict[Variable, list[Variable]] = {}
    pending = [last]
    while pending:
        if (each := pending.pop()) not in edges:
            edges[each] = list(needs(each))
            pending += edges[each]
    try:
        return list(TopologicalSorter(edges).static_order())
    except CycleError:
        raise Unmet("a graph without cycles", f"one before {last.name!r}") from None


class Scope:
    """The values that one graph's nodes can see. Exporters often compute weights from others."""

    def __init__(
        self,
        graph: "GraphProto",
        opsets: Sequence["OperatorSetIdProto"],
        outer: "Scope | None" = None,
        owner: "NodeProto | None" = None,
    ) -> None:
        """A subgraph belongs to the node `owner`, which is in `outer`."""
        self.graph, self.opsets, self.outer, self.owner = graph, opsets, outer, owner
        self.nodes = {name: node for node in graph.node for name in node.output if name}
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        # An input that has an initializer is a weight, which the caller may override.
        self.inputs = [value.name for value in graph.input if value.name not in self.tensors]
        self.sizes = dict(_fixed_sizes(graph))
        self._inner = [
            [Scope(each, opsets, self, node) for each in subgraphs(node)] for node in graph.node
        ]

    def walk(self) -> Iterator[tuple["NodeProto", "Scope"]]:
        """Every node with its scope, in order, those in branches and loops too."""
        for node, scopes in zip(self.graph.node, self._inner, strict=True):
            yield node, self
            for scope in scopes:
                yield from scope.walk()

    def inside(self, node: "NodeProto") -> list["Scope"]:
        """The scopes of the node's subgraphs."""
        return [scope for scopes in self._inner for scope in scopes if scope.owner == node]

    def find(self, name: str) -> Variable:
        is_own = name in self.nodes or name in self.tensors or name in self.inputs
        return Variable(name, self) if is_own or not self.outer else self.outer.find(name)

    def constant(self, name: str) -> np.ndarray | None:
        """The value of `name`, or None if it can differ from run to run."""
        order = topological_order(self.find(name), lambda each: each.operands)
        if any(map(varies, order)):
            return None
        values: dict[Variable, np.ndarray] = {}
        for each in order:
            operands = {operand.name: values[operand] for operand in each.operands}
            values[each] = each.scope._evaluate(each.name, operands)
        return values[order[-1]]

    def _evaluate(self, name: str, operands: dict[str, np.ndarray]) -> np.ndarray:
        from onnx import ValueInfoProto, helper, numpy_helper
        from onnx.reference import ReferenceEvaluator

        if name in self.sizes:
            return self.sizes[name]
        if (tensor := self.tensors.get(name)) is not None:
            if tensor.data_location == tensor.EXTERNAL:
                raise Unmet("the model's path", f"a model whose {name!r} is in another file")
            return numpy_helper.to_array(tensor)
        # Given a bare node, the evaluator would read it by the newest opset.
        node, inputs = self.nodes[name], [ValueInfoProto(name=each) for each in operands]
        graph = helper.make_graph([node], name, inputs, [ValueInfoProto(name=name)])
        try:
            evaluator = ReferenceEvaluator(helper.make_model(graph, opset_imports=self.opsets))
            (value,) = evaluator.run(None, operands)
        except Exception as error:  # Each operator fails in its own way.
            needed = f"to compute the constant {name!r}"
            raise Unmet(needed, f"an error from its {node.op_type}: {error}") from error
        return np.asarray(value)


def _fixed_sizes(graph: "GraphProto") -> Iterator[tuple[str, np.ndarray]]:
    """The results of Shape nodes that read only axes of a declared size.

    PyTorch cuts a weight into gates by the width of the state, whose batch size may be free.
    """
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] in types:
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            axes = types[node.input[0]].shape.dim[bounds.get("start") : bounds.get("end")]
            if axes and all(axis.dim_value > 0 for axis in axes):
                yield node.output[0], np.array([axis.dim_value for axis in axes], np.int64)


def varies(variable: Variable) -> bool:
    """Whether it is an input, is random, or comes from a subgraph, which can read the inputs."""
    if variable.node is None:
        return variable.name not in variable.scope.tensors
    return variable.node.op_type.startswith(_RANDOM) or bool(subgraphs(variable.node))
