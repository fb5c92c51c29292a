"""The built-in cells' gate equations and their backward passes, written once for all back ends.

Gates arrive activated. A backward function does the work that needs no gradient, then returns the
linear rest, so that a kernel can run the first part ahead of time.
"""

from collections.abc import Callable
from functools import cache, partial

from jaxtyping import Array

from cells.activations import activate, activate_backward
from cells.cell import BuiltInCell, Cell, Pullback, StagedCell
from cells.checks import Unmet
from cells.step import Gates

Linear = Callable[[Array], tuple[Array, ...]]
Name = str | None  # An activation's.


def lstm_memory(c: Array, f: Array, i: Array, g: Array) -> Array:
    return f * c + i * g


def lstm_memory_backward(c: Array, f: Array, i: Array, g: Array) -> Linear:
    return lambda d: (d * f, d * c, d * g, d * i)


def lstm_hidden(c: Array, o: Array, activation: Name = "tanh") -> Array:
    return o * activate(activation, c)


def lstm_hidden_backward(c: Array, o: Array, activation: Name = "tanh") -> Linear:
    shown = activate(activation, c)
    return lambda d: (activate_backward(activation, shown, d * o), d * shown)


def lstm(
    c: Array, f: Array, i: Array, g: Array, o: Array, activation: Name = "tanh"
) -> tuple[Array, Array]:
    c = lstm_memory(c, f, i, g)
    return c, lstm_hidden(c, o, activation)


def lstm_backward(
    c: Array, f: Array, i: Array, g: Array, o: Array, activation: Name = "tanh"
) -> Pullback:
    through_memory = lstm_memory_backward(c, f, i, g)
    through_hidden = lstm_hidden_backward(lstm_memory(c, f, i, g), o, activation)

    def pull(cotangents: tuple[Array, Array]) -> tuple[Array, ...]:
        d_c, d_h = cotangents
        d_c_from_h, d_o = through_hidden(d_h)
        return *through_memory(d_c + d_c_from_h), d_o

    return pull


def peephole_lstm(c: Array, gate: Gates, activation: Name = "tanh") -> tuple[Array, Array]:
    to_f, to_i, to_o = gate.peephole
    c = lstm_memory(c, gate(0, plus=to_f * c), gate(1, plus=to_i * c), gate(2))
    return c, lstm_hidden(c, gate(3, plus=to_o * c), activation)


def gru_candidate(
    r: Array, from_state: Array, from_input: Array, activation: Name = "tanh"
) -> Array:
    return activate(activation, from_input + r * from_state)


def gru_blend(h: Array, z: Array, n: Array) -> Array:
    return (1 - z) * n + z * h


def gru_hidden(
    h: Array, r: Array, z: Array, from_state: Array, from_input: Array, activation: Name = "tanh"
) -> Array:
    return gru_blend(h, z, gru_candidate(r, from_state, from_input, activation))


def gru_hidden_backward(
    h: Array, r: Array, z: Array, from_state: Array, from_input: Array, activation: Name = "tanh"
) -> Linear:
    n = gru_candidate(r, from_state, from_input, activation)

    def pull(d: Array) -> tuple[Array, ...]:
        d_sum = activate_backward(activation, n, d * (1 - z))
        return d * z, d_sum * from_state, d * (h - n), d_sum * r, d_sum

    return pull


def gru(h: Array, *gates: Array, activation: Name = "tanh") -> tuple[Array, Array]:
    r, z, from_state, from_input = gates
    h = gru_hidden(h, r, z, from_state, from_input, activation)
    return h, h


def gru_backward(h: Array, *gates: Array, activation: Name = "tanh") -> Pullback:
    r, z, from_state, from_input = gates
    pull = gru_hidden_backward(h, r, z, from_state, from_input, activation)
    return lambda cotangents: pull(cotangents[0] + cotangents[1])


def gru_reset_before(h: Array, gate: Gates) -> tuple[Array, Array]:
    r, z = gate(0), gate(1)
    h = gru_blend(h, z, gate(2, reads=r * gate.h))
    return h, h


def elman(_: Array, h: Array) -> tuple[Array, Array]:
    return h, h


@cache
def lstm_cell(activation: Name, gate_activation: Name, /) -> Cell:
    gates = gate_activation, gate_activation, activation, gate_activation
    return BuiltInCell(_with(lstm, activation), gates, backward=_with(lstm_backward, activation))


@cache
def with_peepholes(cell: Cell) -> Cell:
    if len(cell.gates) != 4 or cell != lstm_cell(cell.gates[2], cell.gates[0]):
        raise Unmet("the LSTM for peephole connections", cell)
    return StagedCell(_with(peephole_lstm, cell.gates[2]), cell.gates, products=((0, 1, 2, 3),))


@cache
def gru_cell(activation: Name, gate_activation: Name, reset_after: bool, /) -> Cell:
    r_z = gate_activation, gate_activation
    if not reset_after:
        gates = *r_z, activation
        return StagedCell(gru_reset_before, gates, products=((0, 1), (2,)), h_is_memory=True)
    update, backward = _with(gru, activation), _with(gru_backward, activation)
    return BuiltInCell(update, (*r_z, None, None), (0, 1, 3), (0, 1, 2), backward=backward)


@cache
def rnn_cell(activation: Name, /) -> Cell:
    return Cell(elman, (activation,))


def _with(function: Callable, activation: Name) -> Callable:
    """The usual activation keeps the function's name, and its identity when it is pickled."""
    return function if activation == "tanh" else partial(function, activation=activation)


LSTM = lstm_cell("tanh", "sigmoid")
GRU = gru_cell("tanh", "sigmoid", True)
