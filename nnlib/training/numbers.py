"""Users' data as NumPy arrays."""

import numpy as np

from cells.checks import Unmet


def holds_numbers(array: np.ndarray | np.generic) -> bool:
    """Not objects, bytes or strings. NumPy has no kind for bfloat16, so this lists the others."""
    return array.dtype.kind not in "OSUT"


def as_numbers(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Unmet(f"{name} to be rectangular", f"{value!r:.60}") from None
    if not holds_numbers(array):
        raise Unmet(f"{name} to hold numbers, such as token ids", f"{value!r:.60}", TypeError)
    return array
