"""What masks and resets do to a step. Flags broadcast against the state; None means all true.

Everything selects and nothing multiplies, so that NaN or infinity in a dropped value stays there.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool


def select(flag: Array | None, chosen: Any, otherwise: Any) -> Any:
    """The tree `chosen` where `flag` is true, and the tree `otherwise` elsewhere."""
    if flag is None:
        return chosen
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def zero_unless(flag: Array | None, tree: Any) -> Any:
    return select(flag, tree, jax.tree.map(lambda _: 0.0, tree))


def advance(
    step: Callable[[Any], tuple[Any, Any]],
    state: Any,
    initial: Any,
    live: Array | None,
    keep: Array | None,
) -> tuple[Any, Any]:
    """`state, extra = step(state)`: from `initial` unless `keep`, and undone unless `live`."""
    state = select(keep, state, initial)
    new_state, extra = step(state)
    return select(live, new_state, state), extra


def kept_steps(
    live: Bool[Array, "..."] | None, reset: Bool[Array, "..."], axis: int, reverse: bool
) -> Bool[Array, "..."]:
    """Which steps inherit the state of the step that ran before them, with time along `axis`.

    A reset marks a piece's first step. In reverse a piece is entered at its last live step, so the
    restart moves to the live step before the reset.
    """
    live = jnp.ones_like(reset) if live is None else live
    if not reverse:
        return ~(live & reset)
    steps = reset.shape[axis]
    # The least code among later steps is the next live step's, and its low bit is that reset.
    code = jnp.where(
        live, 2 * lax.broadcasted_iota(jnp.int32, reset.shape, axis) + reset, 2 * steps
    )
    padding = [(-1, 1, 0) if i == axis else (0, 0, 0) for i in range(reset.ndim)]
    later = lax.cummin(lax.pad(code, jnp.int32(2 * steps), padding), axis, reverse=True)
    return ~(live & (later % 2 == 1))
