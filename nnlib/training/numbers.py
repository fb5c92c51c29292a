"""Users' data as NumPy arrays."""

from typing import Any

import numpy as np


def as_numbers(caller: str, name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{caller} needs {name} to be rectangular: {error}") from None
    if array.dtype.kind in "OSUT":
        raise TypeError(
            f"{caller} needs {name} to hold numbers, such as token ids, but got {value!r:.60}."
        )
    return array
