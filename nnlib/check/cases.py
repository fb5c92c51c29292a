"""The layers and sizes that a kernel is tried on. It skips those that it does not support."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells import Cell
from cells.backends.native import FUNCTIONS
from nnlib.layers import GRU, LSTM, Recurrent

DTYPES = "float32", "bfloat16", "float16"


def _update(
    memory: tuple[Array, Array], a: Array, b: Array, c: Array, decay: Array | float = 0.9
) -> PyTree:
    fast = a * memory[0] + (1 - a) * b
    slow = decay * memory[1] + 0.1 * fast
    return (fast, slow), jnp.tanh(slow + c)


_custom = partial(Cell, _update, ("sigmoid", "tanh", None), recurrent=(0, 1), initial=(0.0, 0.5))
LAYERS: dict[str, Callable[..., PyTree]] = {
    "lstm": LSTM.init,
    "gru": GRU.init,
    "custom": partial(Recurrent.init, cell=_custom()),
}
# Each of a job's `records.features`, besides its cell: a layer, and the arguments for it.
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "recurrent_dropout": ("gru", {"recurrent_dropout": 0.25}),
    "zoneout": ("lstm", {"zoneout": 0.25}),
    "layer_norm": ("lstm", {"layer_norm": True}),
    "projection": ("lstm", {"projection": 20}),
    "peephole": ("lstm", {"peephole": True}),
    "reset_after=False": ("gru", {"reset_after": False}),
    "heads": ("gru", {"heads": 2}),
    "learn_initial_state": ("lstm", {"learn_initial_state": True}),
    "recurrent=()": ("custom", {"cell": _custom(recurrent=())}),
    "parameters": ("custom", {"cell": _custom(parameters={"decay": jax.nn.initializers.ones})}),
}


class Case(NamedTuple):
    """One layer, whose input is as wide as its state.

    A timed case is a plain call. Any other has both directions, masks, resets and a given state.
    """

    cell: str  # "lstm", "gru", or "custom", whose backward pass is derived; or a function's name.
    dtype: str
    steps: int
    batch: int
    width: int
    timed: bool = False
    setting: str | None = None  # One of `SETTINGS`.

    @property
    def features(self) -> list[str]:
        """As `records.features` names them."""
        if self.cell in FUNCTIONS:
            return [self.cell]
        return [f"{self.cell} cells", *filter(None, [self.setting])]

    def __str__(self) -> str:
        layer = f"{self.cell} with {self.setting}" if self.setting else self.cell
        return f"{layer}, {self.dtype}, T = {self.steps}, B = {self.batch}, H = {self.width}"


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
        *(
            Case(cell, dtype, 7, 19, 50, setting=name)
            for name, (cell, _) in SETTINGS.items()
            for dtype in DTYPES[:2]
        ),
        *(Case("lstm", dtype, 10_000, 3, 64) for dtype in DTYPES),  # Small errors may add up.
        *(Case(name, "float32", 150, 7, 131) for name in FUNCTIONS if platform == "cpu"),
        *(Case(*kind, *shape, timed=True) for kind in kinds for shape in TIMED_SHAPES[platform]),
    ]
