"""The fast back end for every platform: hand-written passes in plain JAX."""

from cells.backends.xla.passes import backward, forward
from cells.backends.xla.tuning import tune

__all__ = ["backward", "forward", "tune"]
