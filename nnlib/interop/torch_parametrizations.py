"""Weights that PyTorch stores in parts, and computes before each call."""

import re

import jax.numpy as jnp
import numpy as np

from cells.checks import Unmet, describe
from nnlib.interop.checks import check_weight


def fold_parametrizations(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """`arrays` with the parts of each pruned or normalised weight replaced by that weight.

    >>> fold_parametrizations({"w_g": np.array([[10.0]]), "w_v": np.array([[3.0, 4.0]])}, "")
    {'w': array([[6., 8.]])}
    """
    for first in arrays:
        for pattern, partner, combine in _FORMS:
            match = re.fullmatch(pattern, first)
            if match and (second := match.expand(partner)) in arrays and match[1] not in arrays:
                rest = {key: array for key, array in arrays.items() if key not in (first, second)}
                weight = combine(prefix + second, arrays[first], arrays[second])
                # A part may itself be in parts, as when a normalised weight is pruned.
                return fold_parametrizations(rest | {match[1]: weight}, prefix)
    if unknown := [key for key in arrays if re.search(r"^parametrizations\.|_orig$", key)]:
        raise Unmet(
            "weights that are plain, pruned or under weight_norm",
            f"{[prefix + key for key in unknown]}. Pass the whole state_dict(), and first remove "
            "any other parametrization, such as spectral_norm",
        )
    return arrays


def _prune(name: str, weight: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if mask.shape != weight.shape:
        raise Unmet(f"{name} of shape {list(weight.shape)}", describe(mask))
    return weight * mask.astype(weight.dtype)


def _weight_norm(name: str, v: np.ndarray, g: np.ndarray) -> np.ndarray:
    """`g * v / |v|`. The norm is over the axes in which `g` has one entry."""
    kept = [axis for axis, size in enumerate(g.shape[: v.ndim]) if size > 1][:1]
    shape = tuple(size if axis in kept else 1 for axis, size in enumerate(v.shape))
    check_weight(name, g, shape if g.ndim else ())
    wide = v.astype(jnp.promote_types(v.dtype, jnp.float32))
    summed = tuple(axis for axis in range(v.ndim) if axis not in kept)
    return (g * wide / np.sqrt(np.sum(wide**2, summed, keepdims=True))).astype(v.dtype)


# The key of the part that has the weight's shape, the other part's, and what joins them.
_FORMS = [
    (r"(.+)_orig", r"\1_mask", _prune),
    (r"(.+)_v", r"\1_g", _weight_norm),
    (r"parametrizations\.(.+)\.original1", r"parametrizations.\1.original0", _weight_norm),
]
