"""The layers and sizes that a kernel is tried on. It is spared those that it refuses."""

from itertools import product
from typing import NamedTuple

DTYPES = "float32", "bfloat16", "float16"


class Case(NamedTuple):
    """One layer, whose input is as wide as its state.

    A timed case is a plain call. Any other has both directions, masks, resets and a given state.
    """

    cell: str  # "lstm", "gru", or "custom", whose backward pass is derived.
    dtype: str
    steps: int
    batch: int
    width: int
    timed: bool = False
    recurrent_dropout: float = 0.0

    def __str__(self) -> str:
        return f"{self.cell}, {self.dtype}, T = {self.steps}, B = {self.batch}, H = {self.width}"


# A GPU kernel differs for each multiple of 64 units. Odd sizes need padding.
COMPARED_SHAPES = (7, 19, 20), (33, 3, 100), (2, 37, 150), (9, 17, 256)
TIMED_SHAPES = {
    "cpu": [(200, 1, 64), (4, 8, 128), (100, 32, 128), (20, 32, 512)],
    "cuda": [(256, 16, 64), (256, 32, 128), (256, 64, 256), (4, 32, 128), (32, 1024, 128)],
}


def cases_for(platform: str) -> list[Case]:
    kinds = list(product(("lstm", "gru"), DTYPES))
    return [
        *(Case(*kind, *shape) for kind in kinds for shape in COMPARED_SHAPES),
        *(Case("custom", dtype, 7, 19, 50) for dtype in DTYPES),
        *(Case("gru", dtype, 7, 19, 50, recurrent_dropout=0.25) for dtype in DTYPES),
        *(Case("lstm", dtype, 10_000, 3, 64) for dtype in DTYPES),  # Small errors may add up.
        *(Case(*kind, *shape, timed=True) for kind in kinds for shape in TIMED_SHAPES[platform]),
    ]
