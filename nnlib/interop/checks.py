"""Checks on another library's weights and settings."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from cells.checks import Unmet, describe


def check_weight(name: str, array: np.ndarray, shape: tuple[int | str, ...]) -> None:
    """`array` must be floating and of `shape`, in which a word stands for any positive size."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise Unmet(f"{name} to be floating", describe(array), TypeError)
    if array.ndim != len(shape) or not all(
        size > 0 if isinstance(needed, str) else size == needed
        for size, needed in zip(array.shape, shape, strict=True)
    ):
        raise Unmet(f"{name} of shape [{', '.join(map(str, shape))}]", describe(array))


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise Unmet(f"{name} to be {' or '.join(map(repr, choices))}", repr(value))


def check_activation_is_given(kind: str, activation: str | None, choices: Sequence[str]) -> None:
    """An RNN's activation is too often not the default to be assumed."""
    if kind == "RNN":
        check_choice("an RNN's activation, which its weights do not reveal,", activation, choices)
