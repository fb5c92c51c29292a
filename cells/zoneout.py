"""Zoneout (Krueger et al., 2017): units keep their state at random, or else by expectation.

JAX draws one seed for each step of each sequence, and each unit hashes that. This is pointwise, so
it runs inside a kernel, and a draw for every unit would cost more than the rest of the step.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, PRNGKeyArray

from cells.hashing import mix, word
from cells.masking import select
from cells.weights import State

GOLDEN_RATIO = 0x9E3779B9
DRAWN_BITS = 24


def draw_seeds(key: PRNGKeyArray, clock: Array, batch: int) -> Int32[Array, "T B 1"]:
    """`clock` numbers the steps."""
    keys = jax.vmap(partial(jax.random.fold_in, key))(clock)
    bits = jax.vmap(lambda key: jax.random.bits(key, (batch, 1), jnp.uint32))(keys)
    return lax.bitcast_convert_type(bits, jnp.int32)


def zone_out(
    rate: float,
    seed: Int32[Array, "B 1"] | None,
    units: Callable[[Array], Array],
    old: State,
    new: State,
    h_is_memory: bool,
) -> State:
    """`units(like)` numbers the units. All of a unit's memories stay or change together."""
    if rate == 1:
        return old
    if seed is None:
        # A memory that starts at -inf has no value yet to blend with.
        memory = jax.tree.map(lambda o, n: jnp.where(jnp.isinf(o), n, o), old[1], new[1])
        return jax.tree.map(lambda o, n: rate * o + (1 - rate) * n, (old[0], memory), new)

    def stays(like: Array, stream: int) -> Array:
        counter = units(like) * word(2) + word(stream)
        drawn = lax.shift_right_logical(
            mix(seed + counter * word(GOLDEN_RATIO)), word(32 - DRAWN_BITS)
        )
        return drawn < word(round(rate * 2**DRAWN_BITS))

    memory_stays = stays(jax.tree.leaves(new[1])[0], 0)
    h_stays = memory_stays if h_is_memory else stays(new[0], 1)
    return select(h_stays, old[0], new[0]), select(memory_stays, old[1], new[1])
