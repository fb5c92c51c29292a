"""The entry point for sequences: checks, layout, direction, and the choice of back end."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from cells import backends, equations
from cells.cell import Cell
from cells.checks import (
    Unmet,
    as_floating,
    check_rate,
    check_shape,
    check_state,
    describe,
    naming_errors,
)
from cells.folding import foldable
from cells.job import Job, RecurrentWeights, Result, State, initial_state, weight_shapes
from cells.masking import kept_steps
from cells.placement import batch_parallel, vary_together
from cells.precision import matmul_precision, wide_dtype
from cells.remat import in_segments
from cells.timeline import Timeline

_SETTINGS = "cell", "time_major", "reverse", "recurrent_dropout", "zoneout", "remat", "backend"


@partial(jax.jit, static_argnames=_SETTINGS)
@naming_errors
def recur(
    cell: Cell,
    weights: RecurrentWeights,
    x: Float[Array, "B T D"],
    state: State | None = None,
    *,
    mask: Bool[Array, "B T"] | None = None,
    reset: Bool[Array, "B T"] | None = None,
    key: PRNGKeyArray | None = None,
    time_major: bool = False,
    reverse: bool = False,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
    remat: bool = False,
    backend: str = "auto",
) -> tuple[Float[Array, "B T H"], State]:
    """Run `cell` over a batch of sequences, and return every `h` and the last `(h, memory)`.

    A step where `mask` is false keeps the state and outputs zero, and its `x` is never used. A live
    step where `reset` is true starts a separate sequence. With `time_major`, B and T change places.

    >>> import cells
    >>> weights = RecurrentWeights(jnp.ones((1, 4)), jnp.ones((1, 4)), jnp.zeros(4))
    >>> x = jnp.array([[[20.0], [jnp.nan]]])
    >>> outputs, (h, c) = recur(cells.LSTM, weights, x, mask=jnp.array([[True, False]]))
    >>> print(outputs.ravel().round(2), c.ravel().round(2))
    [0.76 0.  ] [1.]
    """
    x = as_floating("x", x)
    if x.ndim != 3:
        raise Unmet("x with batch, time and feature axes", describe(x))
    _check_weights(cell, weights, x.shape[2])
    check_rate("recurrent_dropout", recurrent_dropout)
    check_rate("zoneout", zoneout)
    time_axis, batch_axis = (0, 1) if time_major else (1, 0)
    initial = initial_state(cell, weights, (x.shape[batch_axis],), wide_dtype(x))
    if isinstance(state, tuple | list) and len(state) == 2:
        state = state[0], state[1]  # A named tuple serves too.
    state = initial if state is None else state
    check_state(state, initial)
    live, reset = _flags("mask", mask, x), _flags("reset", reset, x)

    drops_state = key is not None and recurrent_dropout > 0
    wide = wide_dtype(x, *jax.tree.leaves(state))
    choice = backends.choose(
        backend, cell, weights, x, dtype=wide, zoneout=zoneout, drops_state=drops_state
    )
    run = _Pass(cell, choice.name, backend == "auto", Timeline(time_axis, reverse), zoneout, remat)

    def start(weights: Any, x: Array, state: Any, live: Any, reset: Any, key: Any) -> Result:
        weights, state = jax.tree.map(lambda a: a.astype(wide), (weights, state))
        keep = None if reset is None else kept_steps(live, reset, time_axis, reverse)
        job = Job(weights, x, state, live, keep)
        if key is not None:
            job = _add_noise(job, key, recurrent_dropout, zoneout, time_axis)
        job = vary_together(job)
        return run(job) if choice.name == "reference" else foldable(run, job, batch_axis)

    return batch_parallel(start, x, batch_axis)(weights, x, state, live, reset, key)


@dataclass(frozen=True)
class _Pass:
    """Runs a job. Equal passes share their compiled code."""

    cell: Cell
    backend: str
    chosen: bool
    time: Timeline
    zoneout: float
    remat: bool
    precision: str | None = field(default_factory=matmul_precision)

    def __call__(self, job: Job) -> Result:
        if self.remat and job.x.size and job.x.shape[self.time.axis] > 1:
            twin = replace(self, backend="reference")._whole
            return in_segments(self._whole, twin, self.time, job)
        return self._whole(job)

    def _whole(self, job: Job) -> Result:
        run = backends.runner(self.backend, self.cell, self.time, self.zoneout, chosen=self.chosen)
        with jax.default_matmul_precision(self.precision):
            return run(job)


def _add_noise(job: Job, key: Array, dropout: float, zoneout: float, time_axis: int) -> Job:
    dropout_key, zoneout_key = jax.random.split(key)
    if dropout:
        h = job.state[0]
        kept = jax.random.bernoulli(dropout_key, 1 - dropout, h.shape).astype(h.dtype)
        job = job._replace(h_scale=kept / (1 - dropout) if dropout < 1 else kept)
    if zoneout:
        clock = jnp.arange(job.x.shape[time_axis]).reshape(-1, 1, 1).swapaxes(0, time_axis)
        job = job._replace(key=zoneout_key, clock=clock)
    return job


def _flags(name: str, flags: Array | None, x: Array) -> Array | None:
    if flags is None:
        return None
    flags = jnp.asarray(flags)
    check_shape(name, flags, x.shape[:2])
    if flags.dtype != bool:
        raise Unmet(f"a boolean {name}", describe(flags), TypeError)
    return flags[..., None]


def _check_weights(cell: Cell, weights: RecurrentWeights, input_size: int) -> None:
    h_size = len(weights.recurrent)
    width = h_size if weights.projection is None else len(weights.projection)
    for name, shape in weight_shapes(cell, input_size, width, h_size).items():
        if (array := getattr(weights, name)) is not None:
            check_shape(f"weights.{name}", as_floating(name, array), shape)
    if weights.peephole is not None and cell != equations.LSTM:
        raise Unmet("the LSTM for peephole connections", cell)
