"""The plain scan under ordinary autodiff: the oracle, and the home of what is not pointwise."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from cells import equations
from cells.activations import activate
from cells.backends.job import Gradients, Job, Result, Saved, Target, Wanted, Zoneout
from cells.cell import Memory, by_gate
from cells.masking import advance, select, zero_unless
from cells.precision import matmul, with_operand_dtype
from cells.weights import State

LAYER_NORM_EPSILON = 1e-5


def run(job: Job) -> Result:
    hs, state = with_operand_dtype(_scan, job.x.dtype, job.in_running_order())
    return zero_unless(job.live, job.time.from_running_order(hs)), state


def tune(job: Job, target: Target) -> None:
    """There is nothing to choose."""


def forward(job: Job, tuning: None, save: bool) -> tuple[Result, None]:
    return run(job), None


def backward(
    job: Job, tuning: None, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    _, pull = jax.vjp(lambda arrays: run(job.with_differentiable(arrays)), job.differentiable)
    return pull(cotangents)[0]


def _scan(dtype: np.dtype, job: Job) -> Result:
    def step(state: State, inputs: PyTree) -> tuple[State, Array]:
        xw, live, carries_state, stay = inputs

        def update(old: State) -> tuple[State, None]:
            new = _update(dtype, job, xw, *old)
            return new if job.zoneout is None else _zone_out(job.zoneout.rate, stay, old, new), None

        state, _ = advance(update, state, job.cell.initial_state, live, carries_state)
        return state, state[0]

    xw = matmul(job.x, job.weights.input, dtype)
    stay = None if job.zoneout is None else _draw_zoneout(job.zoneout, job.state)
    if job.weights.gain is not None or job.weights.peephole is not None:
        # These have so many intermediate values that recomputing them beats storing them.
        policy = jax.checkpoint_policies.dots_saveable
        step = jax.checkpoint(step, prevent_cse=False, policy=policy)
    if job.steps == 0:  # Without `jit`, JAX refuses to scan nothing.
        return job.time.zeros(job.state[0], 0, job.state[0].shape[1], job.x.dtype), job.state
    state, hs = lax.scan(step, job.state, (xw, job.live, job.carries_state, stay))
    return hs.astype(job.x.dtype), state


def _update(dtype: np.dtype, job: Job, xw: Array, h: Array, memory: Memory) -> State:
    cell, weights, h, wide = job.cell, job.weights, job.scaled(h), h.dtype
    numbers = range(len(cell.gates))
    from_input, bias = by_gate(cell.inputs, xw.astype(wide)), by_gate(numbers, weights.bias[None])

    def times(rows: Array, matrix: Array) -> Array:
        return matmul(rows, matrix, dtype).astype(wide)

    def gate(j: int, from_state: Array | int) -> Array:
        total = jnp.broadcast_to(from_input.get(j, 0) + from_state, (job.batch, job.width))
        if weights.gain is not None:
            total = _normalise(total.astype(wide)) * by_gate(numbers, weights.gain[None])[j]
        return activate(cell.gates[j], total + bias[j])

    if cell == equations.GRU_RESET_BEFORE:
        u_gates, u_candidate = jnp.split(weights.recurrent, [2 * h.shape[1]], axis=1)
        r, z = (gate(j, su) for j, su in by_gate((0, 1), times(h, u_gates)).items())
        memory, h = cell.update(memory, r, z, gate(2, times(r * h, u_candidate)))
    elif weights.peephole is not None:
        su = by_gate(numbers, times(h, weights.recurrent))
        peep_f, peep_i, peep_o = jnp.split(weights.peephole, 3)
        f, i = gate(0, su[0] + peep_f * memory), gate(1, su[1] + peep_i * memory)
        memory = equations.lstm_memory(memory, f, i, gate(2, su[2]))
        h = equations.lstm_hidden(memory, gate(3, su[3] + peep_o * memory))
    else:
        su = by_gate(cell.recurrent, times(h, weights.recurrent))
        memory, h = cell.update(memory, *(gate(j, su.get(j, 0)) for j in numbers))
    return h if weights.projection is None else times(h, weights.projection), memory


def _normalise(x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + LAYER_NORM_EPSILON)


def _draw_zoneout(zoneout: Zoneout, state: State) -> tuple[Array, Array] | None:
    """Which units of `h` and of the memory stay as they are, at each step."""
    if zoneout.key is None or zoneout.clock is None:
        return None
    h, memory, *_ = jax.tree.leaves(state)
    keys = jax.vmap(partial(jax.random.fold_in, zoneout.key))(zoneout.clock.ravel())
    shape = h.shape[0], h.shape[1] + memory.shape[1]
    stay = jax.vmap(partial(jax.random.bernoulli, p=jnp.float32(zoneout.rate), shape=shape))(keys)
    return stay[..., : h.shape[1]], stay[..., h.shape[1] :]


def _zone_out(rate: float, stay: tuple[Array, Array] | None, old: State, new: State) -> State:
    """Krueger et al. (2017): keep units at random in training, and else by expectation."""
    if rate == 1:
        return old
    if stay is None:
        # A memory that starts at -inf has no value yet to blend with.
        old = jax.tree.map(lambda o, n: jnp.where(jnp.isinf(o), n, o), old, new)
        return jax.tree.map(lambda o, n: rate * o + (1 - rate) * n, old, new)
    h_is_memory = any(new[0] is part for part in jax.tree.leaves(new[1]))
    stay_h, stay_memory = stay[1] if h_is_memory else stay[0], stay[1]
    return select(stay_h, old[0], new[0]), select(stay_memory, old[1], new[1])
