"""xLSTM's scalar memory, which has exponential gates."""

from typing import NamedTuple, Self, Unpack

import jax.numpy as jnp
from jax.nn import log_sigmoid
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells import Cell
from cells.checks import Unmet, naming_errors
from cells.weights import State
from nnlib.layers.options import Options, documenting_options
from nnlib.layers.stack import Stack


def slstm(
    memory: tuple[Array, Array, Array], log_i: Array, f: Array, z: Array, o: Array
) -> tuple[tuple[Array, Array, Array], Array]:
    c, n, m = memory
    # An empty memory must not raise the stabiliser, or `n` could underflow.
    log_f = jnp.where(n > 0, log_sigmoid(f) + m, -jnp.inf)
    m = jnp.maximum(log_f, log_i)
    i, f = jnp.exp(log_i - m), jnp.exp(log_f - m)
    c, n = f * c + i * z, f * n + i
    return (c, n, m), o * (c / n)


CELL = Cell(slstm, (None, None, "tanh", "sigmoid"), initial=(0.0, 0.0, 0.0))


class SLSTMState(NamedTuple):
    """The paper's `c` and `n` are `exp(m)` times these. All start at zero."""

    h: Float[Array, "*B stack H"]
    c: Float[Array, "*B stack H"]
    n: Float[Array, "*B stack H"]
    m: Float[Array, "*B stack H"]


class SLSTM(Stack):
    """xLSTM's scalar memory (Beck et al., 2024). The state is `(h, c, n, m)`.

        i, f, z, o = x @ input + h @ recurrent + bias
        c = sigmoid(f) * c + exp(i) * tanh(z)
        n = sigmoid(f) * n + exp(i)
        h = sigmoid(o) * c / n

    With `heads`, a unit's gates read only the `h` of its own head.

    >>> outputs, state = SLSTM.init(jax.random.key(0), 3, 4, heads=2)(jnp.ones((5, 3)))
    >>> outputs.shape, state.n.shape
    ((5, 4), (1, 4))
    """

    @property
    def cell(self) -> Cell:
        return CELL

    @classmethod
    @documenting_options
    @naming_errors
    def init(
        cls, key: PRNGKeyArray, input_size: int, hidden_size: int, **options: Unpack[Options]
    ) -> Self:
        """Within each head the forget biases run from 3 to 6. The other biases are zero.

        By default, weights are uniform within ±1/√hidden_size. This layer refuses `zoneout`.
        """
        heads = options.get("heads", 1)

        def biases(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            forget = jnp.tile(jnp.linspace(3, 6, hidden_size // heads, dtype=dtype), heads)
            return jnp.pad(forget, (hidden_size, 2 * hidden_size))

        defaults: Options = {"bias_init": biases}
        return cls._init(key, input_size, hidden_size, {}, **defaults | options)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.zoneout:
            raise Unmet("no zoneout, which would part c and n from their scale m", self.zoneout)

    def _to_learned(self, initial: State) -> State:
        """`n` starts at 1, since an empty memory has no gradient."""
        h, (c, n, m) = initial
        return h, (c, n + 1, m)

    def _to_state(self, parts: State) -> SLSTMState:
        return SLSTMState(parts[0], *parts[1])

    def _from_state(self, state: SLSTMState) -> State:
        return state[0], tuple(state[1:])
