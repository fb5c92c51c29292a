"""The built-in cells' gate equations and their backward passes, written once for all back ends.

Gates arrive activated. A backward function does the work that needs no gradient, then returns the
linear rest, so that a kernel can run the first part ahead of time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cells.cell import Cell, Pullback

Linear = Callable[[Array], tuple[Array, ...]]


def lstm_memory(c: Array, f: Array, i: Array, g: Array) -> Array:
    return f * c + i * g


def lstm_memory_backward(c: Array, f: Array, i: Array, g: Array) -> Linear:
    return lambda d: (d * f, d * c, d * g, d * i)


def lstm_hidden(c: Array, o: Array) -> Array:
    return o * jnp.tanh(c)


def lstm_hidden_backward(c: Array, o: Array) -> Linear:
    tanh_c = jnp.tanh(c)
    return lambda d: (d * o * (1 - tanh_c * tanh_c), d * tanh_c)


def lstm(c: Array, f: Array, i: Array, g: Array, o: Array) -> tuple[Array, Array]:
    c = lstm_memory(c, f, i, g)
    return c, lstm_hidden(c, o)


def lstm_backward(c: Array, f: Array, i: Array, g: Array, o: Array) -> Pullback:
    through_memory = lstm_memory_backward(c, f, i, g)
    through_hidden = lstm_hidden_backward(lstm_memory(c, f, i, g), o)

    def pull(cotangents: tuple[Array, Array]) -> tuple[Array, ...]:
        d_c, d_h = cotangents
        d_c_from_h, d_o = through_hidden(d_h)
        return *through_memory(d_c + d_c_from_h), d_o

    return pull


def gru_candidate(r: Array, from_state: Array, from_input: Array) -> Array:
    return jnp.tanh(from_input + r * from_state)


def gru_blend(h: Array, z: Array, n: Array) -> Array:
    return (1 - z) * n + z * h


def gru_hidden(h: Array, r: Array, z: Array, from_state: Array, from_input: Array) -> Array:
    return gru_blend(h, z, gru_candidate(r, from_state, from_input))


def gru_hidden_backward(
    h: Array, r: Array, z: Array, from_state: Array, from_input: Array
) -> Linear:
    n = gru_candidate(r, from_state, from_input)

    def pull(d: Array) -> tuple[Array, ...]:
        d_sum = d * (1 - z) * (1 - n * n)
        return d * z, d_sum * from_state, d * (h - n), d_sum * r, d_sum

    return pull


def gru(h: Array, *gates: Array) -> tuple[Array, Array]:
    h = gru_hidden(h, *gates)
    return h, h


def gru_backward(h: Array, *gates: Array) -> Pullback:
    pull = gru_hidden_backward(h, *gates)
    return lambda cotangents: pull(cotangents[0] + cotangents[1])


def gru_reset_before(h: Array, r: Array, z: Array, n: Array) -> tuple[Array, Array]:
    """`r` has already acted, on the `h` that went into `n`."""
    h = gru_blend(h, z, n)
    return h, h


def elman(_: Array, h: Array) -> tuple[Array, Array]:
    return h, h


def elman_relu(memory: Array, total: Array) -> tuple[Array, Array]:
    return elman(memory, jax.nn.relu(total))


LSTM = Cell(lstm, ("sigmoid", "sigmoid", "tanh", "sigmoid"), backward=lstm_backward)
GRU = Cell(
    gru,
    ("sigmoid", "sigmoid", None, None),
    inputs=(0, 1, 3),
    recurrent=(0, 1, 2),
    backward=gru_backward,
)
GRU_RESET_BEFORE = Cell(gru_reset_before, ("sigmoid", "sigmoid", "tanh"))
RNN = {
    "tanh": Cell(elman, ("tanh",)),
    "sigmoid": Cell(elman, ("sigmoid",)),
    "relu": Cell(elman_relu, (None,)),
}
