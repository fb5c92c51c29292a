"""Equations as text that reads like the Python they came from."""

import itertools
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nnlib.pointwise.equations import Equations
from nnlib.pointwise.expressions import Apply, Constant, Expr, Input, topological_order

COMPARISON, SUM, PRODUCT, SIGN, ATOM = range(5)
INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
    "gt": (">", COMPARISON),
    "ge": (">=", COMPARISON),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
}


class Text(NamedTuple):
    words: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.words if self.binding >= binding else f"({self.words})"


def listing(equations: Equations) -> list[str]:
    """A typed line for each assignment, and for each value that is shared or outlives its slot."""
    roots = [value for _, value in equations.assignments]
    uses = Counter(
        [*roots, *(operand for node in topological_order(*roots) for operand in node.operands)]
    )
    temporaries = (f"_{number}" for number in itertools.count())
    texts: dict[Expr, Text] = {n: Text(n.name) for n in uses if isinstance(n, Input)}
    lines = []

    def emit(name: str, node: Expr) -> Text:
        dtype = node.type.dtype if isinstance(node, Apply) else equations.dtype
        dtype = equations.dtype if jnp.issubdtype(dtype, jnp.floating) else dtype
        lines.append(f"{name}: {dtype} = {texts[node].words}")
        return Text(name)

    for slot, root in equations.assignments:
        for node in topological_order(root):
            if node not in texts:
                texts[node] = _describe(node, [texts[x] for x in node.operands], equations.dtype)
                uses.subtract(node.operands)
                if uses[node] > 1 and node is not root and isinstance(node, Apply):
                    texts[node] = emit(next(temporaries), node)
        uses[root] -= 1
        for node, text in texts.items():
            if text.words == slot and uses[node] > 0 and node is not root:
                texts[node] = emit(next(temporaries), node)
        texts[root] = emit(slot, root)
    return lines


def _describe(node: Expr, operands: list[Text], dtype: np.dtype) -> Text:
    match node:
        case Constant(value):
            number = np.asarray(value)
            floating = jnp.issubdtype(number.dtype, jnp.floating)
            return Text(str((number.astype(dtype) if floating else number)[()]))
        case Apply("neg"):
            return Text(f"-{operands[0].within(ATOM)}", SIGN)
        case Apply("integer_pow", params=params):
            return Text(f"{operands[0].within(ATOM)} ** {params['y']}", SIGN)
        case Apply("select_n") if len(operands) == 3:
            return Text(f"where({operands[0].words}, {operands[2].words}, {operands[1].words})")
        case Apply("convert_element_type", params=params):
            return Text(f"{params['new_dtype']}({operands[0].words})")
        case Apply(op) if op in INFIX:
            # Floating arithmetic does not regroup, so the right side always shows its brackets.
            (symbol, binding), (left, right) = INFIX[op], operands
            return Text(f"{left.within(binding)} {symbol} {right.within(binding + 1)}", binding)
    assert isinstance(node, Apply)
    return Text(f"{node.op}({', '.join(operand.words for operand in operands)})")
