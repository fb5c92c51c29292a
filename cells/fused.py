"""Marian's one-step operators: a cell's pointwise part, fused, with its backward pass by hand.

`xw` and `su` are the input's and the state's projections and `b` is the bias; their last axis holds
the gates side by side. Leading axes broadcast. Arithmetic is float32 or wider, and the result has
the promoted dtype of the state and the two projections.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from cells import equations
from cells.activations import activate, activate_backward
from cells.cell import join
from cells.checks import Unmet, as_floating, describe, naming_errors
from cells.masking import select, zero_unless
from cells.precision import wide_dtype
from cells.transforms.forward_mode import with_forward_mode
from cells.transforms.sharding import vary_together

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


def _as_arrays(*values: ArrayLike | None) -> list[Array | None]:
    return [x if x is None or isinstance(x, jax.Array) else jnp.asarray(x) for x in values]


@partial(jax.jit, static_argnums=0)
def _apply(
    op: _Operator, state: Array, xw: Array, su: Array, b: Array, mask: Array | None
) -> Array:
    arrays = {"the state": state, "xw": xw, "su": su, "b": b}
    for name, array in arrays.items():
        as_floating(name, array)
    batch = _batch_shape(op, arrays)
    live = None if mask is None else _live(mask, batch)
    fast, reference = partial(_aligned, _fused, op), partial(_aligned, _reference, op)
    return with_forward_mode(fast, reference)(live, state, xw, su, b)


def _aligned(
    function: Callable[..., Array], op: _Operator, live: Array | None, *arrays: Array
) -> Array:
    """Call `function` on arrays of one batch shape, dtype and sharding, as its gradient assumes."""
    rank, wide = max(x.ndim for x in arrays), wide_dtype(*arrays)
    operands = [lax.broadcast_to_rank(x.astype(wide), rank) for x in arrays]
    # Unlike `broadcast_to`, adding zeros also spreads the sharding.
    zeros = sum(jnp.zeros_like(x[..., :1]) for x in operands)
    result = function(op, *vary_together((live, *(x + zeros for x in operands))))
    with jax.numpy_dtype_promotion("standard"):
        return result.astype(jnp.result_type(*arrays[:3]))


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
    return (mask[..., None] if mask.shape == batch else mask).astype(bool)


def _forward(
    op: _Operator, live: Array | None, state: Array, *terms: Array
) -> tuple[Array, list[Array]]:
    blocks = [jnp.split(term, op.blocks, axis=-1) for term in terms]
    totals = [reduce(add, (blocks[t][gate.block] for t in gate.terms)) for gate in op.gates]
    gates = list(map(activate, (gate.activation for gate in op.gates), zero_unless(live, totals)))
    return select(live, op.equation(state, *gates), state), gates


def _reference(op: _Operator, live: Array | None, *operands: Array) -> Array:
    return _forward(op, live, *operands)[0]


def _fused_forward(
    op: _Operator, marked: CustomVJPPrimal | None, *operands: CustomVJPPrimal
) -> tuple[Array, PyTree]:
    live = None if marked is None else marked.value
    result, gates = _forward(op, live, *(x.value for x in operands))
    # Residuals must be pytrees of arrays, so () and None record who wants a gradient.
    wanted = [() if x.perturbed else None for x in operands]
    return result, (live, operands[0].value, gates, wanted)


def _fused_backward(op: _Operator, residuals: PyTree, d_result: Array) -> tuple[Array | None, ...]:
    live, state, gates, wanted = residuals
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


_fused = jax.custom_vjp(_reference, nondiff_argnums=(0,))
_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)
