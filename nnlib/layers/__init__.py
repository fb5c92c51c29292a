"""Parameters and the calls that apply them."""

from nnlib.layers.attention import Attention, Source
from nnlib.layers.conditional_gru import Attended, ConditionalGRU
from nnlib.layers.embedding import Embedding
from nnlib.layers.linear import Linear

__all__ = ["Attended", "Attention", "ConditionalGRU", "Embedding", "Linear", "Source"]
