"""A pytree in one file. docs/checkpoints.md specifies the format.

Every later release must read what this one writes: add a version, never change one.
"""

from nnlib.training.checkpoint.loading import Checkpoint, load
from nnlib.training.checkpoint.saving import encode, save

__all__ = ["Checkpoint", "encode", "load", "save"]
