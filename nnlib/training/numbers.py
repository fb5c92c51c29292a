"""Users' data as NumPy arrays."""

import numpy as np

from cells.checks import Unmet


def as_numbers(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Unmet(f"{name} to be rectangular", f"{value!r:.60}") from None
    if array.dtype.kind in "OSUT":
        raise Unmet(f"{name} to hold numbers, such as token ids", f"{value!r:.60}", TypeError)
    return array
