"""Sequences of unequal lengths in one array."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

# NumPy's in a batch and JAX's in a step. Functions that take only the latter would refuse a union.
Array = Any


class Padded(NamedTuple):
    """Sequences as `values` [batch, width, ...], zero after each row's `lengths` [batch]."""

    values: Array
    lengths: Array

    @property
    def mask(self) -> Array:
        """[batch, width], true where a value is real."""
        width = self.values.shape[self.lengths.ndim]
        return self.lengths[..., None] > np.arange(width, dtype=np.int32)

    @property
    def inner(self) -> "Padded":
        """The same values as sequences one level down, with `lengths` [batch, width].

        Where the items all have one length, as here, they are not padded. So code for nested
        sequences also runs on examples that happen to be rectangular.
        """
        if self.values.ndim < self.lengths.ndim + 2:
            raise AttributeError(f"Padded values of shape {self.values.shape} are not nested.")
        return Padded(self.values, self.mask.astype(np.int32) * self.values.shape[self.mask.ndim])


class NestedPadded(Padded):
    """A `Padded` whose items are sequences of unequal lengths too. It still unpacks as a pair."""

    inner_lengths: tuple[Array, ...]  # For each level below the first.

    def __new__(cls, values: Array, lengths: Array, *inner_lengths: Array) -> Self:
        padded = super().__new__(cls, values, lengths)
        padded.inner_lengths = inner_lengths
        return padded

    @property
    def inner(self) -> Padded:
        return nest(self.values, *self.inner_lengths)

    def _replace(self, **fields: Array) -> "NestedPadded":
        return NestedPadded(*Padded(*self)._replace(**fields), *self.inner_lengths)


def nest(values: Array, *lengths: Array) -> Padded:
    """`values` with the lengths of each level, outermost first."""
    return Padded(values, *lengths) if len(lengths) == 1 else NestedPadded(values, *lengths)


_KEYS = [jax.tree_util.GetAttrKey(name) for name in (*Padded._fields, "inner_lengths")]
jax.tree_util.register_pytree_with_keys(
    NestedPadded,
    lambda padded: (list(zip(_KEYS, (*padded, padded.inner_lengths), strict=True)), None),
    lambda _, parts: NestedPadded(*parts[:2], *parts[2]),  # type: ignore[index]
)
