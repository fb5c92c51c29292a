"""The entry point for sequences: it checks the arguments, and hands them on as a `Job`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray

from cells.backends import reference
from cells.backends.choice import Backend, check_backend, choose, why_reference
from cells.backends.job import Job, Result
from cells.backends.timeline import Timeline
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
from cells.equations import with_peepholes
from cells.masking import steps_that_carry_state
from cells.precision import wide_dtype
from cells.quantized import for_inference, holds_quantized
from cells.transforms.directions import BothDirections, can_pair, joined, paired
from cells.transforms.passes import Pass
from cells.transforms.primitive import bind
from cells.transforms.sharding import batch_parallel, likely_target, vary_together
from cells.weights import RecurrentWeights, Sizes, State, check_weights, initial_state
from cells.zoneout import draw_seeds

_SETTINGS = "cell", "time_major", "reverse", "recurrent_dropout", "zoneout", "remat", "backend"


@partial(jax.jit, static_argnames=(*_SETTINGS, "inspect"))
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
    first_step: Integer[Array, ""] | None = None,
    inspect: bool = False,
    opposite: tuple[RecurrentWeights, State | None, PRNGKeyArray | None] | None = None,
) -> tuple[Float[Array, "B T H"], State]:
    """Run `cell` over a batch of sequences, and return every `h` and the last `(h, memory)`.

    Args:
        state: The `(h, memory)` to start from, each `[B, H]` and float32 or wider. By default it is
            the cell's initial one, or `weights.initial`.
        mask: A step where it is false keeps the state and outputs zero, and its `x` is never used.
        reset: A live step where it is true starts a separate sequence.
        key: Turns on the noise of `recurrent_dropout` and `zoneout`.
        time_major: B and T change places in `x`, `mask`, `reset` and the outputs.
        reverse: Run from the last live step to the first.
        recurrent_dropout: The rate of dropout on the `h` that enters the gates.
        zoneout: The probability that a unit keeps its old state at a step.
        remat: Scratch memory for a gradient grows as √T, for one more forward pass.
        backend: "auto", or a back end's name, such as "xla" or "native".
        first_step: The number of the first step, or else 0. Zoneout draws by each step's number.
        inspect: Run a plain scan, and return each step's `(h, memory, gates)` in place of its `h`.
        opposite: The `(weights, state, key)` of a reverse direction, which a GPU runs in the same
            launches. Then the outputs lie side by side, and there is a pair of last states.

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
    check_rate("recurrent_dropout", recurrent_dropout)
    check_rate("zoneout", zoneout)
    check_backend(backend)
    if opposite and (reverse or inspect):
        raise Unmet("neither reverse nor inspect beside opposite", "one of them")
    time = Timeline(0 if time_major else 1, reverse)
    live, reset = _flags("mask", mask, x), _flags("reset", reset, x)

    def checked(time: Timeline, weights: RecurrentWeights, state: State | None) -> Job:
        check_weights(cell, weights, x.shape[2])
        initial = initial_state(cell, weights, (x.shape[time.batch_axis],), wide_dtype(x))
        if isinstance(state, tuple | list) and len(state) == 2:
            state = state[0], state[1]  # A named tuple serves too.
        state = initial if state is None else state
        check_state(state, initial)
        return _job(cell, time, weights, x, state, live, resets=reset is not None)

    def completed(job: Job, key: Array | None, reset: Array | None, first: Array | None) -> Job:
        job = _with_noise(_widened(job), key, recurrent_dropout, zoneout, first)
        if reset is None:
            return job
        return replace(job, carries_state=steps_that_carry_state(job.live, reset, *job.time))

    def run(directions: list[tuple[Job, Array | None]], *shared: Array | None) -> Result:
        jobs = vary_together([completed(*each, *shared) for each in directions])
        return reference.inspect(*jobs) if inspect else _run(jobs, backend, remat)  # type: ignore[return-value]

    directions = [(checked(time, weights, state), key)]
    if opposite:
        directions += [(checked(time._replace(reverse=True), *opposite[:2]), opposite[2])]
    return batch_parallel(run, x, time.batch_axis)(directions, reset, first_step)


def backend_for(
    cell: Cell,
    weights: RecurrentWeights,
    x: Float[Array, "B T D"],
    *,
    key: PRNGKeyArray | None,
    recurrent_dropout: float,
    zoneout: float,
) -> Backend:
    """What "auto" takes for these arguments of `recur`, on the devices where they lie."""

    def describe_job(weights: RecurrentWeights, x: Array, key: Array | None) -> Job:
        state = initial_state(cell, weights, x.shape[:1], wide_dtype(x))
        job = _job(cell, Timeline(1), weights, x, state, None, resets=False)
        return _with_noise(job, key, recurrent_dropout, zoneout)

    job = jax.eval_shape(describe_job, weights, x, key)
    if reason := why_reference("auto", job):
        return Backend("reference", reason)
    return choose("auto", job, likely_target((x, weights)))


def _job(
    cell: Cell,
    time: Timeline,
    weights: RecurrentWeights,
    x: Array,
    state: State,
    live: Array | None,
    *,
    resets: bool,
) -> Job:
    """Back ends always get a bias. They get a learned initial state, whole, only with resets."""
    dtype, learned = weights.input.dtype, resets and weights.initial is not None
    if weights.bias is None:
        bias = jnp.zeros(len(cell.gates) * Sizes.of(cell, weights).width, dtype)
        weights = weights._replace(bias=bias)
    initial = initial_state(cell, weights, (), wide_dtype(x, dtype)) if learned else None
    cell = cell if weights.peephole is None else with_peepholes(cell)
    return Job(cell, time, weights._replace(initial=initial), x, state, live)


def _run(jobs: list[Job], backend: str, remat: bool) -> Result:
    """Run one direction, or both as one pass."""
    job = jobs[0]
    if len(jobs) == 2 and not can_pair(*jobs):
        return joined("infer", *(_run([each], backend, remat) for each in jobs))
    has_segments = not jax.export.is_symbolic_dim(job.steps) and job.steps > 1 and job.x.size != 0
    plan = Pass("reference" if why_reference(backend, job) else backend, remat and has_segments)
    if len(jobs) == 2:
        plan, job = BothDirections(plan.backend, plan.remat), paired(*jobs)
    # A primitive would hide what the cell closes over from `grad`.
    if plan.backend == "reference" and (job.cell.holds_tracer or not plan.remat):
        return plan.run_reference(job)
    return bind(plan, job)


def _widened(job: Job) -> Job:
    """With weights and state in the dtype of the arithmetic. Quantized matrices stay integers."""
    wide = wide_dtype(job.x, *jax.tree.leaves(job.state))
    weights, state = jax.tree.map(
        lambda a: a if a.dtype == jnp.int8 else a.astype(wide), (job.weights, job.state)
    )
    job = replace(job, weights=weights, state=state)
    return for_inference(job) if holds_quantized(weights) else job


def _with_noise(
    job: Job, key: Array | None, dropout: float, zoneout: float, first_step: Array | None = None
) -> Job:
    job = replace(job, zoneout=zoneout)
    if key is None:
        return job
    dropout_key, zoneout_key = jax.random.split(key)
    if dropout:
        h = job.state[0]
        kept = jax.random.bernoulli(dropout_key, jnp.float32(1 - dropout), h.shape).astype(h.dtype)
        job = replace(job, h_scale=kept / (1 - dropout) if dropout < 1 else kept)
    if zoneout:
        clock = jnp.arange(job.steps, dtype=jnp.uint32) + jnp.asarray(
            0 if first_step is None else first_step, jnp.uint32
        )
        seeds = draw_seeds(zoneout_key, clock, job.batch).swapaxes(0, job.time.axis)
        job = replace(job, zoneout_seeds=seeds)
    return job


def _flags(name: str, flags: Array | None, x: Array) -> Array | None:
    if flags is None:
        return None
    flags = jnp.asarray(flags)
    check_shape(name, flags, x.shape[:2])
    if flags.dtype != bool:
        raise Unmet(f"a boolean {name}", describe(flags), TypeError)
    return flags[..., None]
