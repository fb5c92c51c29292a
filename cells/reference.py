"""The plain scan under ordinary autodiff: the oracle, and the home of what is not pointwise."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells import equations
from cells.activations import activate
from cells.cell import Cell, by_gate
from cells.job import Job, Result, State
from cells.masking import advance, select
from cells.precision import matmul, operand_dtype
from cells.timeline import Timeline

LAYER_NORM_EPSILON = 1e-5


def run(cell: Cell, time: Timeline, job: Job, zoneout: float = 0.0) -> Result:
    return time.in_running_order(partial(scan, cell, zoneout=zoneout), job)


def scan(cell: Cell, job: Job, zoneout: float = 0.0) -> Result:
    def step(state: State, inputs: Any) -> tuple[State, Array]:
        xw, live, keep, stay = inputs

        def update(old: State) -> tuple[State, None]:
            new = _update(cell, job, xw, *old)
            return _zone_out(zoneout, stay, old, new) if zoneout else new, None

        state, _ = advance(update, state, cell.initial_state, live, keep)
        return state, state[0]

    xw = matmul(job.x, job.weights.input, operand_dtype(job.x))
    stay = None if job.key is None else _draw_zoneout(zoneout, job)
    if job.weights.gain is not None or job.weights.peephole is not None:
        # These have so many intermediate values that recomputing them beats storing them.
        policy = jax.checkpoint_policies.dots_saveable
        step = jax.checkpoint(step, prevent_cse=False, policy=policy)
    state, hs = lax.scan(step, job.state, (xw, job.live, job.keep, stay))
    return hs.astype(job.x.dtype), state


def _update(cell: Cell, job: Job, xw: Array, h: Array, memory: Any) -> State:
    weights, h = job.weights, job.scaled(h)
    times = partial(matmul, dtype=operand_dtype(job.x))
    numbers = range(len(cell.gates))
    from_input, bias = by_gate(cell.inputs, xw), by_gate(numbers, weights.bias)

    def gate(j: int, from_state: Any) -> Array:
        total = jnp.broadcast_to(from_input.get(j, 0) + from_state, (h.shape[0], bias[j].size))
        if weights.gain is not None:
            total = _normalise(total) * by_gate(numbers, weights.gain)[j]
        return activate(cell.gates[j], total + bias[j])

    if cell == equations.GRU_RESET_BEFORE:
        u_gates, u_candidate = jnp.split(weights.recurrent, [2 * h.shape[1]], axis=1)
        r, z = (gate(j, su) for j, su in by_gate((0, 1), times(h, u_gates)).items())
        memory, h = cell.update(memory, r, z, gate(2, times(r * h, u_candidate)))
    elif weights.peephole is not None:
        su, (peep_f, peep_i, peep_o) = (
            by_gate(numbers, times(h, weights.recurrent)),
            weights.peephole,
        )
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


def _draw_zoneout(rate: float, job: Job) -> tuple[Array, Array]:
    """Which units of `h` and of the memory stay as they are, at each step."""
    assert job.key is not None and job.clock is not None
    h, memory, *_ = jax.tree.leaves(job.state)
    keys = jax.vmap(partial(jax.random.fold_in, job.key))(job.clock.ravel())
    draw = partial(jax.random.bernoulli, p=rate, shape=(h.shape[0], h.shape[1] + memory.shape[1]))
    stay = jax.vmap(draw)(keys)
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
