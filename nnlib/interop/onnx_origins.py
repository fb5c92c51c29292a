"""Whether a value in an ONNX graph comes from the model's inputs, or is stored in the model.

Exporters spread a learned state over the batch in many ways, all of which read an input's shape.
So only a path that carries an input's values counts. Nothing is run on sample inputs, and what
cannot be shown to be zero at every size is taken not to be.
"""

from enum import IntEnum

import numpy as np

from nnlib.interop.onnx_graph import Scope, Variable, topological_order, varies


class Origin(IntEnum):
    """A value that is made from others has the greatest of their origins, as a rule."""

    ZERO = 0
    STORED = 1
    PARTLY_STORED = 2  # Stored entries beside others, as when only one layer's state is learned.
    INPUT = 3


# These read no operand's values, except as sizes.
_SHAPE_ONLY = {
    "Shape", "Size", "ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike",
}  # fmt: skip
# These take their values from the first operand. The others give sizes, positions or a type.
_REARRANGE = {
    "Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split",
    "SplitToSequence", "SequenceAt", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_GATHER = {"Gather", "GatherElements", "GatherND"}
_JOIN = {"Concat", "ConcatFromSequence", "SequenceConstruct", "If"}
# These give zero where all of their operands are zero.
_KEEP_ZERO = _REARRANGE | _JOIN | {"Abs", "Add", "Neg", "Relu", "Sub", "Sum", "Tanh"}


def origin_of(name: str, scope: Scope) -> Origin:
    if (constant := scope.constant(name)) is not None:
        return _stored(constant.any())
    origins: dict[Variable, Origin] = {}
    for each in topological_order(scope.find(name), _sources):
        origins[each] = _origin(each, [origins[source] for source in _sources(each)])
    return origins[scope.find(name)]


def _sources(variable: Variable) -> list[Variable]:
    """The values that this one's are made from."""
    node, scope = variable.node, variable.scope
    if node is None:
        if scope.outer and scope.owner and variable.name in scope.inputs:
            # A loop's body starts from the loop's operands, which line up with it from the end.
            starts = dict(zip(scope.inputs[::-1], scope.owner.input[::-1], strict=False))
            return [scope.outer.find(start)] if (start := starts.get(variable.name)) else []
        return []
    if node.op_type in _SHAPE_ONLY:
        return []
    if node.op_type in _REARRANGE:
        return variable.operands[:1]
    inner = scope.inside(node)
    if node.op_type == "If":
        index = list(node.output).index(variable.name)
        return [branch.find(branch.graph.output[index].name) for branch in inner]
    results = [body.find(output.name) for body in inner for output in body.graph.output]
    return variable.operands + results


def _origin(variable: Variable, sources: list[Origin]) -> Origin:
    node, scope = variable.node, variable.scope
    if node is None and variable.name in scope.inputs:
        return max(sources, default=Origin.STORED if scope.outer else Origin.INPUT)
    operator = node.op_type if node else ""
    if node and operator == "ConstantOfShape":
        from onnx.numpy_helper import to_array

        return _stored(any(to_array(fill.t).any() for fill in node.attribute))
    if not sources:
        is_leaf = not variable.operands and not varies(variable)
        return _stored(not is_leaf or np.any(scope.constant(variable.name)))
    if operator in ("Mul", "MatMul") and Origin.ZERO in sources:
        return Origin.ZERO
    if operator in _GATHER and sources[0] != Origin.INPUT:
        return max(sources) if sources[0] and _is_table(variable) else sources[0]
    if operator == "Where" and sources[1:] == [Origin.ZERO] * 2:
        return Origin.ZERO
    origin = max(sources)
    if operator in _JOIN and origin > Origin.STORED and set(sources) - {Origin.ZERO, Origin.INPUT}:
        return Origin.PARTLY_STORED
    if origin == Origin.PARTLY_STORED and operator not in _REARRANGE:
        return Origin.INPUT
    return origin if operator in _KEEP_ZERO else max(origin, Origin.STORED)


def _stored(nonzero: bool | np.bool_) -> Origin:
    return Origin.STORED if nonzero else Origin.ZERO


def _is_table(gathered: Variable) -> bool:
    """Whether a gather picks among stored rows that differ, as an embedding does.

    For a packed sequence, PyTorch instead permutes the copies of one state by the inputs' lengths.
    """
    assert gathered.node is not None
    data = gathered.operands[0]
    table = data.scope.constant(data.name)
    axis = next((each.i for each in gathered.node.attribute if each.name == "axis"), 0)
    return table is not None and bool(np.any(table != np.take(table, [0], axis)))
