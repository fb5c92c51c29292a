"""Clipping gradients, dense or row-sparse."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from cells.precision import numpy_promotion, wide_dtype
from nnlib.optim.transformations import for_optax
from nnlib.pointwise import Scatter, dense

if TYPE_CHECKING:
    from optax import GradientTransformationExtraArgs as Transformation


def clip_by_global_norm(max_norm: ArrayLike) -> "Transformation":
    """Scale all gradients together so that their joint Euclidean norm is at most `max_norm`.

    It takes sparse gradients, which optax's does not. Put it before an optimizer:
    `optax.chain(nn.optim.clip_by_global_norm(1.0), nn.optim.adam(1e-3))`.
    """
    import optax

    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ValueError(f"clip_by_global_norm needs max_norm ≥ 0, but got {max_norm}.")

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(updates)
        merged = [g.merged() if isinstance(g, Scatter) else dense(g) for g in leaves]
        clipped = _clip([g.rows if isinstance(g, Scatter) else g for g in merged], max_norm)
        pairs = zip(merged, clipped, strict=True)
        leaves = [g.with_rows(new) if isinstance(g, Scatter) else new for g, new in pairs]
        return jax.tree.unflatten(structure, leaves), state

    return for_optax(lambda params: optax.EmptyState(), update)


@jax.jit
@numpy_promotion()
def _clip(arrays: list[Array], max_norm: ArrayLike) -> list[Array]:
    wide = [x.astype(wide_dtype(x.dtype)) for x in arrays]
    square = sum(jnp.sum(jnp.real(x * jnp.conj(x))) for x in wide)
    within = jnp.sqrt(square) <= max_norm
    # The unused branch must not divide by zero, or its derivative would be NaN.
    scale = jnp.where(within, 1, max_norm / jnp.sqrt(jnp.where(within, 1, square)))
    return [(x * scale).astype(like.dtype) for x, like in zip(wide, arrays, strict=True)]
