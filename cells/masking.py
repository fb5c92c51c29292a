"""What masks and resets do to a step. Flags broadcast against the state; None means all true.

Everything selects and nothing multiplies, so that NaN or infinity in a dropped value stays there.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

Tree = TypeVar("Tree")
Extra = TypeVar("Extra")


def select(flag: Array | None, chosen: Tree, otherwise: PyTree) -> Tree:
    """The tree `chosen` where `flag` is true, and the tree `otherwise` elsewhere."""
    if flag is None:
        return chosen
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def zero_unless(flag: Array | None, tree: Tree) -> Tree:
    return select(flag, tree, jax.tree.map(lambda _: 0.0, tree))


def advance(
    step: Callable[[Tree], tuple[Tree, Extra]],
    state: Tree,
    initial: PyTree,
    live: Array | None,
    carries_state: Array | None,
) -> tuple[Tree, Extra]:
    """`state, extra = step(state)`: from `initial` unless `carries_state`, undone unless `live`."""
    state = select(carries_state, state, initial)
    new_state, extra = step(state)
    return select(live, new_state, state), extra


def steps_that_carry_state(
    live: Bool[Array, "..."] | None, reset: Bool[Array, "..."], axis: int, reverse: bool
) -> Bool[Array, "..."]:
    """Which steps inherit the state of the step that ran before them, with time along `axis`.

    A reset marks a sequence's first step. In reverse a sequence is entered at its last live step,
    so the restart moves to the live step before the reset.
    """
    live = jnp.ones_like(reset) if live is None else live
    if not reverse:
        return ~(live & reset)
    # The least code among later steps is the next live step's, and its low bit is that reset.
    none = jnp.asarray(2 * reset.shape[axis], jnp.int32)
    code = 2 * lax.broadcasted_iota(jnp.int32, reset.shape, axis) + reset.astype(jnp.int32)
    padding = [(-1, 1, 0) if i == axis else (0, 0, 0) for i in range(reset.ndim)]
    later = lax.cummin(lax.pad(jnp.where(live, code, none), none, padding), axis, reverse=True)
    return ~(live & (later % 2 == 1))
