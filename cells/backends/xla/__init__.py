"""The fast back end for every platform: hand-written passes in plain JAX.

A step does only what depends on the step before it. All other products are made a chunk at a time,
straight from and into the caller's layout.
"""

from cells.backends.xla.backward_pass import backward
from cells.backends.xla.forward_pass import forward
from cells.backends.xla.tuning import tune

__all__ = ["backward", "forward", "tune"]
