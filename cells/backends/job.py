"""What a back end is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cells.backends.timeline import Timeline
from cells.cell import Cell, Memory
from cells.masking import zero_unless
from cells.weights import RecurrentWeights, State

Result = tuple[Float[Array, "T B P"], State]  # The outputs, zero at dead steps, and the last state.
Gradients = tuple[RecurrentWeights, Array, State]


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

    totals: Float[Array, "T B gates*H"]  # Each gate before its activation.
    memories: Memory  # Each [T, B, H]: the memory before the step, and before any reset.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Wanted:
    """Which of the costly gradients the caller has asked for. The others may come back as zeros."""

    weights: bool = True
    x: bool = True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Zoneout:
    rate: float = field(metadata={"static": True})
    key: PRNGKeyArray | None = None  # Each step folds in its `clock`.
    clock: Int[Array, "T 1 1"] | None = None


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
    zoneout: Zoneout | None = None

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
    def differentiable(self) -> Gradients:
        """The fields that have gradients."""
        return self.weights, self.x, self.state

    def with_differentiable(self, arrays: Gradients) -> Self:
        weights, x, state = arrays
        return replace(self, weights=weights, x=x, state=state)

    def map_steps(self, function: Callable[[Array], Array]) -> Self:
        """Apply `function` to each array that has a time axis."""
        x, live, carries = jax.tree.map(function, (self.x, self.live, self.carries_state))
        zoneout = self.zoneout
        if zoneout is not None and zoneout.clock is not None:
            zoneout = replace(zoneout, clock=function(zoneout.clock))
        return replace(self, x=x, live=live, carries_state=carries, zoneout=zoneout)

    def in_running_order(self) -> Self:
        """The same job with time first and running forwards, and `x` zero at dead steps."""
        job = self.map_steps(self.time.to_running_order)
        return replace(job, time=Timeline(), x=zero_unless(job.live, job.x))

    def scaled(self, h: Array) -> Array:
        """`h`, of one step or with time first, as the recurrent product sees it."""
        if self.h_scale is None:
            return h
        return h * jax.lax.broadcast_to_rank(self.h_scale, h.ndim).astype(h.dtype)
