"""Sequences of unequal lengths in one array."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

# NumPy's in a batch and JAX's in a step. Functions that take only the latter would refuse a union.
Array = Any


class Padded(NamedTuple):
    """Sequences as `values` [batch, width, ...], zero after each row's `lengths` [batch].

    >>> words = nn.Padded(np.array([[7, 8], [5, 0]]), np.array([2, 1]))
    >>> words.mask.tolist()
    [[True, True], [True, False]]
    """

    values: Array
    lengths: Array

    @property
    def mask(self) -> Array:
        """[batch, width], true where a value is real."""
        width = self.values.shape[self.lengths.ndim]
        arange = jnp.arange if jax.export.is_symbolic_dim(width) else np.arange
        positions = arange(width, dtype=np.int32).reshape(*[1] * self.lengths.ndim, width)
        return self.lengths[..., None] > positions

    @property
    def inner(self) -> "Padded":
        """The same values as sequences one level down, with `lengths` [batch, width].

        For the characters of each word, these are the words' lengths. Where the items are vectors
        of one size, each real one has that length.
        """
        if self.values.ndim < self.lengths.ndim + 2:
            raise AttributeError(f"Padded values of shape {self.values.shape} are not nested.")
        return Padded(self.values, self.mask.astype(np.int32) * self.values.shape[self.mask.ndim])


class NestedPadded(Padded):
    """A `Padded` whose items are sequences too. It still unpacks as a pair."""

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
