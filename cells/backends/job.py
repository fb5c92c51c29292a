"""What a back end is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
from jaxtyping import Array, Bool, Float, Int32

from cells.backends.timeline import Index, Timeline
from cells.cell import Cell, Memory
from cells.masking import zero_unless
from cells.step import Conditions, Step, Vectors
from cells.weights import RecurrentWeights, Sizes, State

Result = tuple[Float[Array, "T B P"], State]  # The outputs, zero at dead steps, and the last state.
Gradients = tuple[RecurrentWeights, Array, State]
OVER_TIME = "x", "live", "carries_state", "zoneout_seeds"  # The fields of a job with a time axis.


class Target(NamedTuple):
    """What a program is being lowered for."""

    platform: str  # "cpu", "cuda", "rocm" or "tpu".
    devices: tuple[jax.Device, ...] = ()  # Those that it may run on, where they are known.
    partitioned: bool = False  # The compiler, not `shard_map`, divides it among devices.
    exported: bool = False


class Saved(NamedTuple):
    """What a forward pass leaves for a backward pass, besides its outputs.

    Every back end saves the same, so the two passes may be lowered for different targets. Time
    comes first, in running order. Entries at dead steps mean nothing.
    """

    totals: Float[Array, "T B gates*H"]  # As `Stages.totals` gives them.
    memories: Memory  # Each [T, B, H]: the memory before the step, and before any reset.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Wanted:
    """Which of the costly gradients the caller has asked for. The others may come back as zeros."""

    weights: bool = True
    x: bool = True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Job:
    """One layer in one direction, over a batch. `time` says whether T and B change places."""

    cell: Cell = field(metadata={"static": True})
    time: Timeline = field(metadata={"static": True})
    weights: RecurrentWeights
    x: Float[Array, "T B D"]
    state: State
    live: Bool[Array, "T B 1"] | None = None
    carries_state: Bool[Array, "T B 1"] | None = None  # False where the state restarts.
    h_scale: Float[Array, "B P"] | None = None  # Recurrent dropout's factors.
    zoneout_seeds: Int32[Array, "T B 1"] | None = None
    zoneout: float = field(default=0.0, metadata={"static": True})

    @property
    def steps(self) -> int:
        return self.x.shape[self.time.axis]

    @property
    def batch(self) -> int:
        return self.x.shape[self.time.batch_axis]

    @property
    def width(self) -> int:
        """H, the number of units."""
        return self.weights.bias.shape[0] // len(self.cell.gates)

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.cell, self.weights)

    @property
    def step(self) -> Step:
        return Step(self.cell, self.weights.projection is not None, self.zoneout)

    @property
    def vectors(self) -> Vectors:
        return Vectors.of(self.cell, self.weights)

    def conditions(self, t: Index) -> Conditions:
        carries_state, seed = self.time.read((self.carries_state, self.zoneout_seeds), t)
        return Conditions(carries_state, self.h_scale, seed)

    @property
    def extras(self) -> list[str]:
        """What a step does besides one dense product and `update`. A kernel may lack some."""
        cell, weights = self.cell, self.weights
        used = {
            "zoneout": self.zoneout > 0,
            "layer_norm": weights.gain is not None,
            "projection": weights.projection is not None,
            "peephole": weights.peephole is not None,
            "reset_after=False": len(cell.products) > 1,
            "recurrent=()": not cell.products,
            "parameters": bool(cell.parameters),
            "heads": self.sizes.heads > 1,
            "learn_initial_state": weights.initial is not None,
        }
        return [name for name, is_used in used.items() if is_used]

    @property
    def differentiable(self) -> Gradients:
        """The fields that have gradients."""
        return self.weights, self.x, self.state

    def with_differentiable(self, arrays: Gradients) -> Self:
        weights, x, state = arrays
        return replace(self, weights=weights, x=x, state=state)

    def map_steps(self, function: Callable[[Array], Array]) -> Self:
        """Apply `function` to each array that has a time axis."""
        arrays = {name: getattr(self, name) for name in OVER_TIME}
        return replace(self, **jax.tree.map(function, arrays))

    def in_running_order(self) -> Self:
        """The same job with time first and running forwards, and `x` zero at dead steps."""
        job = self.map_steps(self.time.to_running_order)
        return replace(job, time=Timeline(), x=zero_unless(job.live, job.x))

    def scaled(self, h: Array) -> Array:
        """`h`, of one step or with time first, as the recurrent product sees it."""
        if self.h_scale is None:
            return h
        return h * jax.lax.broadcast_to_rank(self.h_scale, h.ndim).astype(h.dtype)
