"""Finding the numbers in a run that have stopped being finite."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from nnlib.training.paths import leaf_paths


class FiniteCheck:
    """Allows each leaf the infinities and NaNs that it starts with.

    `-inf` may forbid a move, and an optimizer's best loss so far starts as `inf`.
    """

    def __init__(self, start: PyTree) -> None:
        self._allowed = _counts_by_path(start)

    def first_diverged(self, tree: PyTree) -> str | None:
        """The path of a leaf that has more infinities or NaNs than it started with."""
        found = _counts_by_path(tree).items()
        return next((name for name, n in found if (n > self._allowed.get(name, 0)).any()), None)


def _counts_by_path(tree: PyTree) -> dict[str, np.ndarray]:
    return dict(zip(leaf_paths(tree), np.asarray(_count(jax.tree.leaves(tree))), strict=True))


@jax.jit
def _count(leaves: list[Array]) -> Array:
    """[leaves, 2]: how many entries are not finite, and how many of those are NaN."""

    def count(leaf: Array) -> Array:
        if not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact):
            return jnp.zeros(2, int)
        return jnp.stack(
            [jnp.count_nonzero(~jnp.isfinite(leaf)), jnp.count_nonzero(jnp.isnan(leaf))]
        )

    return jnp.stack(list(map(count, leaves)))
