"""Recurrences on plain arrays."""

from cells.cell import Cell
from cells.equations import GRU, LSTM
from cells.fused import gru_step, lstm_cell, lstm_output

__all__ = ["GRU", "LSTM", "Cell", "gru_step", "lstm_cell", "lstm_output"]
