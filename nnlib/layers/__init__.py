"""Parameters and the calls that apply them."""

from cells import Cell, RecurrentWeights
from nnlib.layers.attention import Attention, Source
from nnlib.layers.conditional_gru import Attended, ConditionalGRU
from nnlib.layers.diagonal_cells import RGLRU, MinGRU
from nnlib.layers.embedding import Embedding
from nnlib.layers.layer_norm import LayerNorm
from nnlib.layers.linear import Linear
from nnlib.layers.linear_functions import linear_attention, linear_recurrence
from nnlib.layers.lru import LRU
from nnlib.layers.matrix_memories import MLSTM, GatedDeltaNet, MLSTMState
from nnlib.layers.output_loss import linear_cross_entropy
from nnlib.layers.quantizing import quantize
from nnlib.layers.recurrent import GRU, LSTM, RNN, LSTMState, Recurrent
from nnlib.layers.scanning import scan
from nnlib.layers.slstm import SLSTM, SLSTMState

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "MLSTM",
    "RGLRU",
    "RNN",
    "SLSTM",
    "Attended",
    "Attention",
    "Cell",
    "ConditionalGRU",
    "Embedding",
    "GatedDeltaNet",
    "LSTMState",
    "LayerNorm",
    "Linear",
    "MLSTMState",
    "MinGRU",
    "Recurrent",
    "RecurrentWeights",
    "SLSTMState",
    "Source",
    "linear_attention",
    "linear_cross_entropy",
    "linear_recurrence",
    "quantize",
    "scan",
]
