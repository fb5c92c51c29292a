"""One step of a cell with all of its settings, written once for every back end.

A step is a short sequence of stages: products, normalisations, and pointwise equations between
them. A back end supplies the products, as `Stages`. Every array has a row for each sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from cells.activations import activate
from cells.cell import Cell, Memory, join
from cells.masking import select
from cells.weights import RecurrentWeights, State
from cells.zoneout import zone_out

LAYER_NORM_EPSILON = 1e-5


class Stages:
    """What is not pointwise in a step, and what a back end may do in its own way."""

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        """Each gate's `x @ w + rows @ u + bias`, of the terms that it has; see `early_bias`."""
        raise NotImplementedError

    def project(self, rows: Array) -> Array:
        """`rows @ projection`."""
        raise NotImplementedError

    def mean(self, x: Array) -> Array:
        return x.mean(-1, keepdims=True)

    def normalise(self, x: Array) -> Array:
        return self.standardised(x)[0]

    def standardised(self, x: Array) -> tuple[Array, Array]:
        """Rows with mean 0 and variance 1, and the factor that gave them that variance."""
        centred = x - self.mean(x)
        scale = lax.rsqrt(self.mean(centred * centred) + LAYER_NORM_EPSILON)
        return centred * scale, scale

    def units(self, like: Array) -> Int32[Array, "B H"]:
        """Each unit's number."""
        return lax.broadcasted_iota(jnp.int32, like.shape, 1)

    def activate(self, name: str | None, total: Array) -> Array:
        return activate(name, total)

    def equations(self, cell: Cell) -> Callable[..., tuple[Memory, Array]]:
        return cell.update


class Vectors(NamedTuple):
    """The weights that have one number for each unit, as rows. Unused ones are empty."""

    gain: list[Array]
    late_bias: list[Array]
    peephole: list[Array]
    parameters: dict[str, Array]
    initial: State | None

    @classmethod
    def of(cls, cell: Cell, weights: RecurrentWeights) -> Self:
        def split(joined: Array | None, count: int) -> list[Array]:
            return [] if joined is None else jnp.split(joined.reshape(count, -1), count)

        late_bias, gates = None if weights.gain is None else weights.bias, len(cell.gates)
        parts = split(weights.gain, gates), split(late_bias, gates), split(weights.peephole, 3)
        rows = jax.tree.map(lambda v: v[None], (weights.parameters or {}, weights.initial))
        return cls(*parts, *rows)

    def placed_in(self, weights: RecurrentWeights) -> RecurrentWeights:
        """The reverse of `of`, for gradients. Each one's rows are summed."""
        summed = jax.tree.map(lambda rows: rows.sum(0), self)
        return weights._replace(
            bias=join(summed.late_bias) if summed.late_bias else weights.bias,
            gain=join(summed.gain) if summed.gain else None,
            peephole=jnp.stack(summed.peephole) if summed.peephole else None,
            parameters=summed.parameters or None,
            initial=summed.initial,
        )


def early_bias(weights: RecurrentWeights) -> Array:
    """The bias that joins the products. With layer norm it comes later, among the `Vectors`."""
    return weights.bias if weights.gain is None else jnp.zeros_like(weights.bias)


class Conditions(NamedTuple):
    """What differs between sequences at a step, besides their inputs and states."""

    carries_state: Bool[Array, "B 1"] | None = None
    h_scale: Float[Array, "B P"] | None = None
    zoneout_seed: Int32[Array, "B 1"] | None = None


@dataclass(frozen=True)
class Step:
    """The settings that shape a step and that its `Vectors` and `Conditions` do not show."""

    cell: Cell
    projects: bool = False
    zoneout: float = 0.0

    def take(
        self, stages: Stages, vectors: Vectors, conditions: Conditions, state: State
    ) -> tuple[State, list[Array]]:
        """The state after a live step, and the activated gates."""
        cell, (carries_state, h_scale, seed) = self.cell, conditions
        h, memory = old = select(carries_state, state, vectors.initial or cell.initial_state)
        gates = Gates(cell, stages, vectors, h if h_scale is None else h * h_scale)
        memory, h = cell.run(stages.equations(cell), memory, gates, vectors.parameters)
        h, memory = jax.tree.map(lambda part: part.astype(state[0].dtype), (h, memory))
        new = stages.project(h) if self.projects else h, memory
        if self.zoneout:
            h_is_memory = cell.h_is_memory and not self.projects
            new = zone_out(self.zoneout, seed, stages.units, old, new, h_is_memory)
        return new, [gates.activated[j] for j in range(len(cell.gates))]


class Gates:
    """A step's gates, each made when the cell's equations ask for it."""

    def __init__(self, cell: Cell, stages: Stages, vectors: Vectors, h: Array) -> None:
        self.h, self.peephole = h, vectors.peephole
        self.activated: dict[int, Array] = {}
        self._cell, self._stages, self._vectors = cell, stages, vectors
        self._totals: dict[int, Array] = {}

    def __call__(self, j: int, *, reads: Array | None = None, plus: Array | None = None) -> Array:
        """Gate `j`, whose product `reads` something other than `h`, or `plus` another term."""
        cell, stages, vectors = self._cell, self._stages, self._vectors
        if j not in self._totals:
            group = next((group for group in cell.products if j in group), (j,))
            rows = None if j not in cell.recurrent else self.h if reads is None else reads
            self._totals.update(zip(group, stages.totals(group, rows), strict=True))
        total = self._totals[j] if plus is None else self._totals[j] + plus
        if vectors.gain:
            total = stages.normalise(total) * vectors.gain[j] + vectors.late_bias[j]
        self.activated[j] = stages.activate(cell.gates[j], total)
        return self.activated[j]
