"""The attributes and weights of ONNX's LSTM, GRU and RNN nodes."""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from cells import Cell, equations
from nnlib.interop import gates
from nnlib.interop.onnx_export.graph import Graph


class Form(NamedTuple):
    """A cell, as ONNX knows it."""

    kind: str
    reset_after: bool = False
    activation: str | None = None

    def attributes(self, hidden_size: int, directions: int, reverse: bool) -> dict[str, object]:
        one_way = "reverse" if reverse else "forward"
        attributes: dict[str, object] = {
            "hidden_size": hidden_size,
            "direction": "bidirectional" if directions == 2 else one_way,
        }
        if self.kind == "GRU":
            attributes["linear_before_reset"] = int(self.reset_after)
        if self.activation:
            attributes["activations"] = [self.activation.capitalize()] * directions
        return attributes


def form_of(cell: Cell) -> Form | None:
    """None if no node computes this cell."""
    forms = [
        (equations.LSTM, Form("LSTM")),
        (equations.GRU, Form("GRU", reset_after=True)),
        (equations.gru_cell("tanh", "sigmoid", False), Form("GRU")),
        *((equations.rnn_cell(name), Form("RNN", activation=name)) for name in gates.ACTIVATIONS),
    ]
    return next((form for known, form in forms if known == cell), None)


def store_weights(graph: Graph, directions: list[gates.Foreign], dtype: DTypeLike) -> list[str]:
    """The names of W, R, B and P, or "" for one that is absent."""
    rows = [(d.input.T, d.recurrent.T, np.ravel(d.biases), d.peephole) for d in directions]
    return [
        "" if arrays[0] is None else graph.store(np.array(arrays, dtype))
        for arrays in zip(*rows, strict=True)
    ]
