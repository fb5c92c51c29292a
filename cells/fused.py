"""Marian's one-step operators: a cell's pointwise part, fused, with its backward pass by hand.

`xw` and `su` are the input's and the state's projections and `b` is the bias; their last axis holds
the gates side by side. Leading axes broadcast. Arithmetic is float32 or wider, and the result has
the promoted dtype of the state and the two projections.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from cells import equations
from cells.activations import activate, activate_backward
from cells.cell import join
from cells.checks import Unmet, as_floating, describe, naming_errors
from cells.masking import select, zero_unless
from cells.placement import vary_together
from cells.precision import wide_dtype

XW, SU, BIAS = ALL = range(3)


class _Gate(NamedTuple):
    activation: str | None
    block: int  # Which H columns it reads.
    terms: range | tuple[int, ...] = ALL


class _Operator(NamedTuple):
    blocks: int
    gates: tuple[_Gate, ...]
    equation: Callable[..., Array]
    backward: Callable[..., equations.Linear]


def _gru(from_state: tuple[int, ...], from_input: tuple[int, ...]) -> _Operator:
    r, z = _Gate("sigmoid", 0), _Gate("sigmoid", 1)
    gates = r, z, _Gate(None, 2, from_state), _Gate(None, 2, from_input)
    return _Operator(3, gates, equations.gru_hidden, equations.gru_hidden_backward)


_GRU, _FINAL_GRU = _gru((SU,), (XW, BIAS)), _gru((SU, BIAS), (XW,))
_LSTM_GATES = tuple(_Gate(name, block) for block, name in enumerate(equations.LSTM.gates))
_LSTM_CELL = _Operator(4, _LSTM_GATES[:3], equations.lstm_memory, equations.lstm_memory_backward)
_LSTM_OUTPUT = _Operator(4, _LSTM_GATES[3:], equations.lstm_hidden, equations.lstm_hidden_backward)


@naming_errors
def gru_step(
    state: Float[Array, "*batch H"],
    xw: Float[Array, "*batch 3*H"],
    su: Float[Array, "*batch 3*H"],
    b: Float[Array, " 3*H"],
    mask: ArrayLike | None = None,
    *,
    final: bool = False,
) -> Float[Array, "*batch H"]:
    """One GRU step, with gates in the order r, z, n. Where `mask` is 0 the state is kept.

        r, z = sigmoid(xw + su + b)
        n = tanh(xw + su * r + b), or with `final`, tanh(xw + (su + b) * r)
        (1 - z) * n + z * state

    >>> print(gru_step(jnp.ones(1), jnp.zeros(3), jnp.zeros(3), jnp.zeros(3)))
    [0.5]
    """
    return _apply(_FINAL_GRU if final else _GRU, *_as_arrays(state, xw, su, b, mask))


@naming_errors
def lstm_cell(
    cell: Float[Array, "*batch H"],
    xw: Float[Array, "*batch 4*H"],
    su: Float[Array, "*batch 4*H"],
    b: Float[Array, " 4*H"],
    mask: ArrayLike | None = None,
) -> Float[Array, "*batch H"]:
    """An LSTM's new cell, with gates in the order f, i, g, o. Where `mask` is 0 the cell is kept.

        f, i, g, o = xw + su + b
        sigmoid(f) * cell + sigmoid(i) * tanh(g)

    >>> print(lstm_cell(jnp.ones(1), jnp.zeros(4), jnp.zeros(4), jnp.zeros(4)))
    [0.5]
    """
    return _apply(_LSTM_CELL, *_as_arrays(cell, xw, su, b, mask))


@naming_errors
def lstm_output(
    cell: Float[Array, "*batch H"],
    xw: Float[Array, "*batch 4*H"],
    su: Float[Array, "*batch 4*H"],
    b: Float[Array, " 4*H"],
) -> Float[Array, "*batch H"]:
    """An LSTM's output, `sigmoid(o) * tanh(cell)`, for the `cell` that `lstm_cell` returned.

    >>> print(lstm_output(jnp.array([20.0]), jnp.zeros(4), jnp.zeros(4), jnp.zeros(4)))
    [0.5]
    """
    return _apply(_LSTM_OUTPUT, *_as_arrays(cell, xw, su, b, None))


def _as_arrays(*values: Any) -> list[Any]:
    return [x if x is None or isinstance(x, jax.Array) else jnp.asarray(x) for x in values]


@partial(jax.jit, static_argnums=0)
def _apply(op: _Operator, state: Array, xw: Array, su: Array, b: Array, mask: Any) -> Array:
    arrays = {"the state": state, "xw": xw, "su": su, "b": b}
    for name, array in arrays.items():
        as_floating(name, array)
    batch = _batch_shape(op, arrays)
    live = None if mask is None else _live(mask, batch)
    dtype, wide = jnp.result_type(state, xw, su), wide_dtype(*arrays.values())
    # JAX differentiates the casts and broadcasts, so the rule below sees one shape, dtype and
    # sharding. Unlike `broadcast_to`, adding zeros also spreads the sharding.
    zeros = sum(jnp.zeros_like(x[..., :1], wide) for x in arrays.values())
    operands = [x + zeros for x in arrays.values()]
    return _fused(op, *vary_together((live, *operands))).astype(dtype)


def _batch_shape(op: _Operator, arrays: dict[str, Array]) -> tuple[int, ...]:
    state, *terms = arrays.values()
    got = ", ".join(f"{name} {describe(x)}" for name, x in arrays.items())
    if state.ndim == 0 or any(x.shape[-1:] != (op.blocks * state.shape[-1],) for x in terms):
        raise Unmet(f"a state [..., H], and xw, su and b [..., {op.blocks}H]", got)
    try:
        return jnp.broadcast_shapes(*(x.shape[:-1] for x in arrays.values()))
    except ValueError:
        raise Unmet("leading axes that broadcast", got) from None


def _live(mask: Array, batch: tuple[int, ...]) -> Array:
    if mask.shape not in {(), batch, (*batch, 1)}:
        raise Unmet(f"a mask of shape {list(batch)} or {[*batch, 1]}", describe(mask))
    return (mask[..., None] if mask.shape == batch else mask) != 0


def _forward(op: _Operator, live: Any, state: Array, *terms: Array) -> tuple[Array, list[Array]]:
    blocks = [jnp.split(term, op.blocks, axis=-1) for term in terms]
    gates = [
        activate(gate.activation, zero_unless(live, sum(blocks[t][gate.block] for t in gate.terms)))
        for gate in op.gates
    ]
    return select(live, op.equation(state, *gates), state), gates


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(op: _Operator, live: Any, state: Array, xw: Array, su: Array, b: Array) -> Array:
    return _forward(op, live, state, xw, su, b)[0]


def _fused_forward(op: _Operator, live: Any, *operands: Any) -> tuple[Array, Any]:
    live = None if live is None else live.value
    result, gates = _forward(op, live, *(x.value for x in operands))
    # Residuals must be pytrees of arrays, so () and None record who wants a gradient.
    wanted = [() if x.perturbed else None for x in operands]
    return result, (live, operands[0].value, gates, wanted)


def _fused_backward(op: _Operator, residuals: Any, d_result: Any) -> tuple[Array | None, ...]:
    live, state, gates, wanted = residuals
    if isinstance(d_result, jax.custom_derivatives.SymbolicZero):
        return (None,) * 5
    d_state, *d_gates = op.backward(state, *gates)(d_result)

    def d_term(term: int) -> Array:
        blocks = [jnp.zeros_like(state)] * op.blocks
        for gate, value, d in zip(op.gates, gates, d_gates, strict=True):
            if term in gate.terms:
                blocks[gate.block] = zero_unless(live, activate_backward(gate.activation, value, d))
        return join(blocks)

    return (
        None,
        None if wanted[0] is None else select(live, d_state, d_result),
        *(None if wanted[1 + term] is None else d_term(term) for term in ALL),
    )


_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)
