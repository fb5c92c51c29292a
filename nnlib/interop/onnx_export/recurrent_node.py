"""The attributes and weights of ONNX's LSTM, GRU and RNN nodes."""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from cells import Cell, equations
from cells.activations import ACTIVATIONS
from nnlib.interop import gates, onnx_activations
from nnlib.interop.onnx_export.graph import Graph


class OnnxCell(NamedTuple):
    """A cell, as ONNX knows it."""

    kind: str
    activation: str | None
    gate_activation: str | None = None
    reset_after: bool = False

    @property
    def cell(self) -> Cell:
        if self.kind == "LSTM":
            return equations.lstm_cell(self.activation, self.gate_activation)
        if self.kind == "GRU":
            return equations.gru_cell(self.activation, self.gate_activation, self.reset_after)
        return equations.rnn_cell(self.activation)

    def attributes(self, hidden_size: int, directions: int, reverse: bool) -> dict[str, object]:
        one_way = "reverse" if reverse else "forward"
        attributes: dict[str, object] = {
            "hidden_size": hidden_size,
            "direction": "bidirectional" if directions == 2 else one_way,
        }
        if self.kind == "GRU":
            attributes["linear_before_reset"] = int(self.reset_after)
        return attributes | onnx_activations.write(self.kind, self._asdict(), directions)


def as_onnx_cell(cell: Cell) -> OnnxCell | None:
    """None if no node computes this cell."""
    first = cell.gates[0]
    candidates = [OnnxCell("RNN", first)]
    for activation in ACTIVATIONS:
        candidates += [OnnxCell("LSTM", activation, first)]
        candidates += [
            OnnxCell("GRU", activation, first, reset_after) for reset_after in (True, False)
        ]
    return next((each for each in candidates if each.cell == cell), None)


def store_weights(
    graph: Graph, directions: list[gates.ForeignWeights], dtype: DTypeLike
) -> list[str]:
    """The names of W, R, B and P, or "" for one that is absent."""
    rows = [
        (d.input.T, d.recurrent.T, np.ravel(d.biases) if d.biases else None, d.peephole)
        for d in directions
    ]
    return [
        "" if arrays[0] is None else graph.store(np.array(arrays, dtype))
        for arrays in zip(*rows, strict=True)
    ]
