"""A model's leaves, divided into those that train and those that stay as they are."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from cells.checks import Unmet, describe
from nnlib.optim.transformations import spread_mask
from nnlib.training import paths
from nnlib.training.numbers import holds_numbers

Frozen: TypeAlias = str | Collection[str] | Callable[[PyTree], PyTree] | PyTree
_NUMPY = np.ndarray, np.generic
_CONSTANTS = bool, int, float, complex, str, np.str_, bytes


class Partition:
    """Takes a model apart, and puts it together again.

    The optimizer sees the model with `None` for each frozen leaf. Frozen arrays are arguments of
    the step. Frozen numbers and strings stay here, so that the loss gets them as Python's own.
    """

    def __init__(self, model: PyTree, frozen: Frozen) -> None:
        leaves, self._structure = jax.tree.flatten(model)
        self._names = paths.leaf_paths(model)
        flags = _frozen_flags(model, frozen, self._names)
        self._trained = [i for i, is_frozen in enumerate(flags) if not is_frozen]
        if not self._trained:
            raise Unmet("a model with something to train", "no leaf that is not frozen")
        self._constants, self._arrays = {}, []
        for i, (name, leaf) in enumerate(zip(self._names, leaves, strict=True)):
            if not flags[i]:
                _check_trainable(name, leaf, alone=len(leaves) == 1)
            elif type(leaf) in _CONSTANTS:
                self._constants[i] = leaf
            elif isinstance(leaf, jax.Array) or (isinstance(leaf, _NUMPY) and holds_numbers(leaf)):
                self._arrays.append(i)
            else:
                needed = "frozen leaves to be numeric arrays, numbers or strings"
                raise Unmet(needed, f"{leaf!r:.60} at model{name}", TypeError)

    def split(self, model: PyTree) -> tuple[PyTree, list[Array]]:
        """The part that trains, and the frozen arrays."""
        leaves = jax.tree.leaves(model)
        for i, given in self._constants.items():
            # A resumed run may change a number, but not a string: it may be a word of a vocabulary.
            if isinstance(given, str | bytes) and leaves[i] != given:
                needed = f"model{self._names[i]} to be {leaves[i]!r:.60}, as in the checkpoint"
                raise Unmet(needed, f"{given!r:.60}")
        return self._fill({i: leaves[i] for i in self._trained}), [leaves[i] for i in self._arrays]

    def join(self, trainable: PyTree, arrays: list[Array]) -> PyTree:
        places = [*self._trained, *self._arrays]
        leaves = dict(zip(places, [*jax.tree.leaves(trainable), *arrays], strict=True))
        return self._fill(leaves | self._constants)

    def _fill(self, leaves: dict[int, PyTree]) -> PyTree:
        return jax.tree.unflatten(self._structure, map(leaves.get, range(len(self._names))))


def _frozen_flags(model: PyTree, frozen: Frozen, names: list[str]) -> list[bool]:
    chosen: PyTree = () if frozen is None else [frozen] if isinstance(frozen, str) else frozen
    if type(chosen) in (list, tuple, set, frozenset) and all(isinstance(x, str) for x in chosen):
        branches = list(map(paths.as_branch, chosen))
        for branch in branches:
            if not any(paths.is_within(name, branch) for name in names):
                raise Unmet(
                    "frozen to name parts of the model, as nn.summary does", repr(branch[1:])
                )
        return [any(paths.is_within(name, branch) for branch in branches) for name in names]
    needed = "frozen to be names, or booleans in the form of the model"
    try:
        flags = jax.tree.leaves(spread_mask(frozen, model))
    except ValueError as error:
        raise Unmet(needed, f"{frozen!r:.60} ({str(error).splitlines()[0]})") from None
    if len(flags) != len(names) or not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise Unmet(needed, f"{frozen!r:.60}", TypeError)
    return flags


def _check_trainable(name: str, leaf: object, *, alone: bool) -> None:
    """A Python float could be a weight or a setting, so it is refused unless it is `alone`."""
    if isinstance(leaf, (jax.Array, *_NUMPY)) and jnp.issubdtype(leaf.dtype, jnp.inexact):
        return
    if not (alone and isinstance(leaf, float | complex)):
        raise Unmet(
            "each leaf of the model to be a floating array, or else to be named in frozen=",
            f"{describe(leaf):.60} at model{name}",
            TypeError,
        )
