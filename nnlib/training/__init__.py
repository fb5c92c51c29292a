"""Batches, the training loop and checkpoints."""

from nnlib.training.bucketing import Buckets, buckets
from nnlib.training.checkpoint import load, save
from nnlib.training.history import History
from nnlib.training.loop import FitResult, fit
from nnlib.training.padded import Padded
from nnlib.training.streaming import Streams, Window, streams
from nnlib.training.summarising import summary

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
    "summary",
]
