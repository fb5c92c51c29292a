"""Recurrences on plain arrays."""

from cells.backends.choice import Backend
from cells.cell import Cell
from cells.equations import GRU, LSTM
from cells.fused import gru_step, lstm_cell, lstm_output
from cells.recur import recur
from cells.weights import RecurrentWeights

__all__ = [
    "GRU",
    "LSTM",
    "Backend",
    "Cell",
    "RecurrentWeights",
    "gru_step",
    "lstm_cell",
    "lstm_output",
    "recur",
]
