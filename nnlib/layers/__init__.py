"""Parameters and the calls that apply them."""

from nnlib.layers.embedding import Embedding

__all__ = ["Embedding"]
