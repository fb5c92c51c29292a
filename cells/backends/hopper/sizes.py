"""The sizes that the kernels are built around."""

UNITS = 64  # Hidden units a block.
SEQUENCES = 16  # Sequences a cluster.
MAX_WIDTH = 256
