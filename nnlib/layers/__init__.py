"""Parameters and the calls that apply them."""

from nnlib.layers.attention import Attention, Source
from nnlib.layers.embedding import Embedding
from nnlib.layers.linear import Linear

__all__ = ["Attention", "Embedding", "Linear", "Source"]
