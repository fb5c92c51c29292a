"""Parameters and the calls that apply them."""

from cells import Cell, RecurrentWeights
from nnlib.layers.attention import Attention, Source
from nnlib.layers.conditional_gru import Attended, ConditionalGRU
from nnlib.layers.embedding import Embedding
from nnlib.layers.linear import Linear
from nnlib.layers.recurrent import GRU, LSTM, RNN, LSTMState, Recurrent
from nnlib.layers.scanning import scan

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Attended",
    "Attention",
    "Cell",
    "ConditionalGRU",
    "Embedding",
    "LSTMState",
    "Linear",
    "Recurrent",
    "RecurrentWeights",
    "Source",
    "scan",
]
