"""How each of JAX's primitives is written in ONNX. A primitive with no rule is refused."""

from nnlib.interop.onnx_export.converter import Rule
from nnlib.interop.onnx_export.rules import (
    control,
    elementwise,
    indexing,
    layout,
    node,
    products,
    recurrence,
    reductions,
)

# The first with bitwise operators, and with max and min in a scatter.
OPSET = 18

RULES: dict[str, Rule] = {
    **node.RULES,
    **control.RULES,
    **recurrence.RULES,
    **{
        name: node.as_rule(function)
        for family in (elementwise, indexing, layout, products, reductions)
        for name, function in family.FUNCTIONS.items()
    },
}
