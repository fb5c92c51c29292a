"""JAX's symbolic sizes, such as `batch*time + 1`, computed from the shapes of a model's inputs."""

import ast
import functools
import re
from collections.abc import Sequence

import jax
import numpy as np

from cells.checks import Unmet
from nnlib.interop.onnx_export.graph import Graph

# As JAX prints it. A symbolic size has no other public view.
_LINEAR = re.compile(r"(?:(\d+)\*)?([A-Za-z_]\w*)(?: ([+-] \d+))?")
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}
_FUNCTIONS = {"_max": "Max", "_min": "Min", "_mod": "Mod"}

Shape = Sequence[int]  # Any entry may be symbolic.


class Sizes:
    """Each size is an int64 vector of one entry in the outermost graph, where all can see it."""

    def __init__(self, graph: Graph, inputs: dict[str, Shape]) -> None:
        """Read the symbols from the `inputs`, and make the model fail unless their shapes agree.

        Runtimes do not check that axes of one name have one size, and would often broadcast them.
        """
        self._graph = graph
        self._symbols: dict[str, str] = {}
        free = [
            (name, axis, size, graph.apply("Shape", name, start=axis, end=axis + 1))
            for name, shape in inputs.items()
            for axis, size in enumerate(shape)
            if jax.export.is_symbolic_dim(size)
        ]
        needs = {}
        for name, axis, size, actual in free:
            if (match := _LINEAR.fullmatch(str(size))) and f"_{match[2]}" not in self._symbols:
                if match[3]:
                    actual = graph.apply("Sub", actual, self._parse(match[3].replace("+", "")))
                if match[1]:
                    actual = graph.apply("Div", actual, self._parse(match[1]))
                self._symbols[f"_{match[2]}"] = actual
                need = f"{name} needs axis {axis} to be {size} with {match[2]} at least 1"
                needs[need] = graph.apply("Greater", actual, graph.integers(0))
        for name, axis, size, actual in free:
            need = f"{name} needs axis {axis} to be {size}"
            needs[need] = graph.apply("Equal", actual, self._parse(str(size)))
        zero = graph.integers(0)
        for need, holds in needs.items():
            # ONNX has no assertion. But index 1 is out of range, and the error names the node.
            index = graph.apply("Where", holds, graph.integers(0), graph.integers(1))
            zero = graph.apply("Gather", zero, index, name=need)
        self._symbols = {key: graph.apply("Add", size, zero) for key, size in self._symbols.items()}

    def vector(self, sizes: Shape) -> str:
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self._graph.store(np.array(sizes, np.int64))
        parts = [self._parse(str(size)) for size in sizes]
        return parts[0] if len(parts) == 1 else self._graph.apply("Concat", *parts, axis=0)

    def _parse(self, text: str) -> str:
        # With an underscore before it, no name is one of Python's keywords.
        text = re.sub(r"\b(?=[A-Za-z_])", "_", text).replace("^", "**")
        return self._compute(ast.parse(text.strip(), mode="eval").body)

    def _compute(self, expression: ast.expr) -> str:
        apply = self._graph.apply
        match expression:
            case ast.Constant(int(value)):
                return self._graph.integers(value)
            case ast.Name(name) if name in self._symbols:
                return self._symbols[name]
            case ast.UnaryOp(ast.USub(), operand):
                return apply("Neg", self._compute(operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                factors = [self._compute(base)] * power
                return functools.reduce(functools.partial(apply, "Mul"), factors)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], self._compute(left), self._compute(right))
            case ast.Call(ast.Name(name), operands) if name in _FUNCTIONS:
                return apply(_FUNCTIONS[name], *map(self._compute, operands))
            case ast.Call(ast.Name("_floordiv"), operands):
                a, b = map(self._compute, operands)
                return apply("Div", apply("Sub", a, apply("Mod", a, b)), b)  # Div truncates.
        size = re.sub(r"\b_", "", ast.unparse(expression))
        raise Unmet("each symbol to be some input's size, like n or 2*n + 1", size)
