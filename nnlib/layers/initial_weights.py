"""Drawing a recurrent layer's first weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from cells import Cell, RecurrentWeights
from cells.weights import Sizes, weight_shapes
from nnlib.layers.layer import Initializer, draw, uniform


@dataclass
class Recipe:
    """What to draw. `used` names the fields of `RecurrentWeights` that are not None."""

    cell: Cell
    used: Collection[str]
    dtype: DTypeLike
    init: Initializer | None
    recurrent_init: Initializer | None
    bias_init: Initializer | None
    latest: Array | None = None  # What a user's initializer drew last.

    def __post_init__(self) -> None:
        self.init = self.init and self._in_turn(self.init)
        self.recurrent_init = self.recurrent_init and self._in_turn(self.recurrent_init)

    def _in_turn(self, init: Initializer) -> Initializer:
        """Under `vmap`, orthogonal draws that run at once can deadlock XLA's threads on a CPU."""

        def wait_and_draw(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            if isinstance(self.latest, jax.core.Tracer):
                # Never true of weights, but XLA must finish the last draw to know that.
                key = jnp.where(jnp.isnan(self.latest).all(), jax.random.fold_in(key, 0), key)
            self.latest = init(key, shape, dtype)
            return self.latest

        return wait_and_draw

    def draw(self, key: PRNGKeyArray, sizes: Sizes) -> RecurrentWeights:
        """A field's key does not depend on which others are used."""
        default, shapes = uniform(sizes.width), weight_shapes(self.cell, sizes)
        rules = {
            "input": self.init or default,
            "recurrent": self._recurrent(sizes),
            "bias": self.bias_init or default,
            "peephole": default,
            "projection": self.init or default,
            "gain": jax.nn.initializers.ones,
        }
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        drawn: dict[str, PyTree] = {
            name: draw(rule, keys[name], shapes[name], self.dtype) if name in self.used else None
            for name, rule in rules.items()
        }
        parameters = {
            name: draw(rule, jax.random.fold_in(key, len(shapes) + n), (sizes.width,), self.dtype)
            for n, (name, rule) in enumerate(self.cell.parameters)
        }
        return RecurrentWeights(**drawn, parameters=parameters or None)

    def initial(self, sizes: Sizes) -> PyTree:
        """The cell's own `(h, memory)`, to learn from. A memory at infinity cannot be learned."""

        def memory(value: float) -> Array | None:
            return jnp.full(sizes.width, value, self.dtype) if math.isfinite(value) else None

        return jnp.zeros(sizes.h, self.dtype), jax.tree.map(memory, self.cell.initial)

    def _recurrent(self, sizes: Sizes) -> Initializer:
        block, rule = sizes.width // sizes.heads, self.recurrent_init
        if rule is None:
            return self.init or uniform(block)

        def by_blocks(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            """Each gate of each head on its own, so that each can be orthogonal."""
            keys = jax.random.split(key, shape[1] // block)
            return jnp.concatenate([rule(each, (shape[0], block), dtype) for each in keys], 1)

        return by_blocks
