"""Batches, the training loop and checkpoints."""

from nnlib.training.batches import Buckets, Padded, Streams, Window, buckets, streams
from nnlib.training.checkpoint import load, save
from nnlib.training.history import History
from nnlib.training.loop import FitResult, fit

__all__ = [
    "Buckets",
    "FitResult",
    "History",
    "Padded",
    "Streams",
    "Window",
    "buckets",
    "fit",
    "load",
    "save",
    "streams",
]
