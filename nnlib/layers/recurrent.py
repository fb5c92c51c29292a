"""The recurrent layers: each is a `Stack` of one cell, with its own settings and form of state."""

from dataclasses import replace
from typing import NamedTuple, Self, Unpack

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from cells import Cell, equations
from cells.activations import check_activation
from cells.checks import Unmet, naming_errors
from cells.weights import State
from nnlib.layers.layer import setting
from nnlib.layers.options import Options, documenting_options
from nnlib.layers.stack import Stack


class LSTMState(NamedTuple):
    """The output and the cell, each `[B, layers * directions, units]`."""

    h: Float[Array, "*B stack P"]
    c: Float[Array, "*B stack H"]


class _Gated(Stack):
    """`activation` stands for the equations' tanh, and `gate_activation` for their sigmoid."""

    activation: str | None = setting(default="tanh")
    gate_activation: str | None = setting(default="sigmoid")

    def _check_settings(self) -> None:
        super()._check_settings()
        check_activation("activation", self.activation)
        check_activation("gate_activation", self.gate_activation)


class LSTM(_Gated):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). The state is `(h, c)`.

        f, i, g, o = x @ input + h @ recurrent + bias
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    >>> lstm = LSTM.init(jax.random.key(0), 3, 4, layers=2, bidirectional=True)
    >>> lstm
    LSTM(3 → 4, layers=2, bidirectional=True, float32; 672 parameters)
    >>> outputs, (h, c) = lstm(jnp.ones((2, 5, 3)), lengths=[5, 2])
    >>> outputs.shape, c.shape
    ((2, 5, 8), (2, 4, 4))
    """

    @property
    def cell(self) -> Cell:
        return equations.lstm_cell(self.activation, self.gate_activation)

    @classmethod
    @documenting_options
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        *,
        activation: str | None = "tanh",
        gate_activation: str | None = "sigmoid",
        forget_bias: float = 0.0,
        peephole: bool = False,
        projection: int | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """By default, weights and biases are uniform within ±1/√hidden_size.

        Args:
            activation, gate_activation: In place of tanh and of sigmoid: any of a `Cell`'s `gates`.
            forget_bias: Added to the forget gate's initial bias.
            peephole: Let `f` and `i` see the old `c`, and `o` the new one.
            projection: Multiply `h` by a matrix that makes it this wide.
        """
        own = {"activation": activation, "gate_activation": gate_activation}
        lstm = cls._init(key, input_size, hidden_size, own, peephole, projection, **options)
        if lstm.weights[0].bias is None:
            if forget_bias:
                raise Unmet("a bias to add forget_bias to", "bias=False")
            return lstm
        extra = jnp.where(jnp.arange(4 * hidden_size) < hidden_size, forget_bias, 0)
        weights = [w._replace(bias=w.bias + extra.astype(w.bias.dtype)) for w in lstm.weights]
        return replace(lstm, weights=tuple(weights))

    def _to_state(self, parts: State) -> LSTMState:
        return LSTMState(*parts)


class MemoryIsOutput(Stack):
    """A layer whose cell remembers only `h`, so that the state is that one array."""

    def _to_state(self, parts: State) -> Array:
        return parts[1]  # Back ends keep the memory in full precision.

    def _from_state(self, state: Array) -> State:
        return state, state

    def _to_learned(self, initial: State) -> Array:
        return initial[1]


class GRU(MemoryIsOutput, _Gated):
    """Gated recurrent unit (Cho et al., 2014). The state is `h`.

        r, z = sigmoid(x @ input + h @ recurrent + bias)
        n = tanh(x @ input_n + bias_xn + r * (h @ recurrent_n + bias_hn))
        h = (1 - z) * n + z * h

    The matrices hold r, z, n, and `bias` holds r, z, hn, xn. With `reset_after=False`,
    `n = tanh(x @ input_n + (r * h) @ recurrent_n + bias_n)`, and `bias` holds r, z, n.

    >>> outputs, h = GRU.init(jax.random.key(0), 3, 4)(jnp.ones((5, 3)))
    >>> outputs.shape, h.shape
    ((5, 4), (1, 4))
    """

    reset_after: bool = setting(default=True)

    @property
    def cell(self) -> Cell:
        return equations.gru_cell(self.activation, self.gate_activation, self.reset_after)

    @classmethod
    @documenting_options
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        *,
        activation: str | None = "tanh",
        gate_activation: str | None = "sigmoid",
        reset_after: bool = True,
        **options: Unpack[Options],
    ) -> Self:
        """By default, weights and biases are uniform within ±1/√hidden_size.

        Args:
            activation, gate_activation: In place of tanh and of sigmoid: any of a `Cell`'s `gates`.
            reset_after: Apply `r` after the recurrent product, as PyTorch does, and not before it.
        """
        own = {
            "activation": activation,
            "gate_activation": gate_activation,
            "reset_after": reset_after,
        }
        return cls._init(key, input_size, hidden_size, own, **options)

    def _shown_gates(self, gates: tuple[Array, ...]) -> tuple[Array, ...]:
        """r, z and n."""
        if not self.reset_after:
            return gates
        r, z, from_state, from_input = gates
        return r, z, equations.gru_candidate(r, from_state, from_input, self.activation)


class RNN(MemoryIsOutput):
    """Elman's network, `h = activation(x @ input + h @ recurrent + bias)`. The state is `h`.

    >>> RNN.init(jax.random.key(0), 3, 4, activation="relu")
    RNN(3 → 4, layers=1, activation='relu', float32; 32 parameters)
    """

    activation: str | None = setting(default="tanh")

    def _check_settings(self) -> None:
        super()._check_settings()
        check_activation("activation", self.activation)

    @property
    def cell(self) -> Cell:
        return equations.rnn_cell(self.activation)

    @classmethod
    @documenting_options
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        *,
        activation: str | None = "tanh",
        **options: Unpack[Options],
    ) -> Self:
        """By default, weights and biases are uniform within ±1/√hidden_size.

        Args:
            activation: Any of a `Cell`'s `gates`, such as "relu".
        """
        return cls._init(key, input_size, hidden_size, {"activation": activation}, **options)


class Recurrent(Stack):
    """Any `Cell`, with everything that the built-in layers have. The state is `(h, memory)`.

    >>> def minimal(memory, forget, candidate):
    ...     memory = forget * memory + (1 - forget) * candidate
    ...     return memory, memory
    >>> layer = Recurrent.init(jax.random.key(0), nn.Cell(minimal, ("sigmoid", "tanh")), 3, 4)
    >>> layer(jnp.ones((2, 5, 3)))[0].shape
    (2, 5, 4)
    """

    cell: Cell = setting()

    def _check_settings(self) -> None:
        super()._check_settings()
        if not isinstance(self.cell, Cell):
            raise Unmet("a Cell", repr(self.cell), TypeError)

    @classmethod
    @documenting_options
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        **options: Unpack[Options],
    ) -> Self:
        """By default, weights and biases are uniform within ±1/√hidden_size.

        The cell's own `parameters` come from the initializers that it names.
        """
        return cls._init(key, input_size, hidden_size, {"cell": cell}, **options)
