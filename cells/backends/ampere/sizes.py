"""The sizes that the kernels are built around."""

UNITS = 64  # Hidden units a warpgroup.
SEQUENCES = 8  # Sequences a block.
MAX_WIDTH = 128
