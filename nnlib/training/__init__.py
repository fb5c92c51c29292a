"""Batches, the training loop and checkpoints."""

from nnlib.training.bucketing import Buckets, Padded, buckets
from nnlib.training.checkpoint import load, save
from nnlib.training.history import History
from nnlib.training.loop import FitResult, fit
from nnlib.training.streaming import Streams, Window, streams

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
