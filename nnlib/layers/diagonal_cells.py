"""Layers of a cell that has no recurrent matrix, and is linear in its memory."""

from typing import Self, Unpack

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, softplus
from jax.nn.initializers import lecun_normal, zeros
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from cells import Cell, RecurrentWeights
from cells.checks import naming_errors
from cells.precision import wide_dtype
from nnlib.layers.options import Options, documenting_options
from nnlib.layers.recurrent import MemoryIsOutput

GATE_POWER = 8  # Griffin's `c`.
LEAST_VARIANCE = 1e-12  # The slope of its root is infinite at zero.


def mingru(h: Array, z: Array, candidate: Array) -> tuple[Array, Array]:
    h = (1 - z) * h + z * jnp.where(candidate >= 0, candidate + 0.5, sigmoid(candidate))
    return h, h


def rglru(h: Array, r: Array, i: Array, u: Array, *, decay: Array) -> tuple[Array, Array]:
    return rglru_at_rate(h, r, i, u, rate=_rate(decay))


def _rate(decay: Array) -> Array:
    return GATE_POWER * softplus(decay)


def rglru_at_rate(h: Array, r: Array, i: Array, u: Array, *, rate: Array) -> tuple[Array, Array]:
    a_less_1 = jnp.expm1(-rate * r)  # `1 - a` would round to zero.
    variance = jnp.maximum(-a_less_1 * (2 + a_less_1), LEAST_VARIANCE)
    h = (1 + a_less_1) * h + jnp.sqrt(variance) * i * u
    return h, h


def _griffin_decay(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    a = jax.random.uniform(key, shape, dtype, 0.9, 0.999)
    return jnp.log(jnp.expm1(-jnp.log(a) / GATE_POWER))


MINGRU = Cell(mingru, ("sigmoid", None), recurrent=())
RG_LRU = Cell(
    rglru, ("sigmoid", "sigmoid", None), recurrent=(), parameters={"decay": _griffin_decay}
)
RG_LRU_AT_RATE = Cell(rglru_at_rate, RG_LRU.gates, recurrent=(), parameters={"rate": zeros})


class MinGRU(MemoryIsOutput):
    """The minimal GRU (Feng et al., 2024), whose gates read only `x`. The state is `h`.

        z, n = x @ input + bias
        h = (1 - sigmoid(z)) * h + sigmoid(z) * g(n)

    As in the paper's experiments, `g(n)` is `n + 0.5` from zero upwards, and `sigmoid(n)` below.

    >>> MinGRU.init(jax.random.key(0), 3, 4)
    MinGRU(3 → 4, layers=1, float32; 32 parameters)
    """

    @property
    def cell(self) -> Cell:
        return MINGRU

    @classmethod
    @documenting_options
    @naming_errors
    def init(
        cls, key: PRNGKeyArray, input_size: int, hidden_size: int, **options: Unpack[Options]
    ) -> Self:
        """By default, weights and biases are uniform within ±1/√hidden_size.

        With no recurrent matrix, this layer refuses `heads` and `recurrent_dropout`.
        """
        return cls._init(key, input_size, hidden_size, {}, **options)


class RGLRU(MemoryIsOutput):
    """Griffin's real-gated linear recurrent unit (De et al., 2024). The state is `h`.

        r, i, u = x @ input + bias
        a = exp(-8 * softplus(decay) * sigmoid(r))
        h = a * h + sqrt(1 - a²) * sigmoid(i) * u

    `u` includes the linear layer that comes before the unit in the paper's block.

    >>> outputs, h = RGLRU.init(jax.random.key(0), 3, 4)(jnp.ones((5, 3)))
    >>> outputs.shape, h.shape
    ((5, 4), (1, 4))
    """

    @property
    def cell(self) -> Cell:
        return RG_LRU

    def _cell_and_weights(self, index: int, dtype: DTypeLike) -> tuple[Cell, RecurrentWeights]:
        """The rate is the same at every step, so it is computed before the loop."""
        _, weights = super()._cell_and_weights(index, dtype)
        decay = (weights.parameters or {})["decay"]
        rate = _rate(decay.astype(wide_dtype(decay, dtype)))
        return RG_LRU_AT_RATE, weights._replace(parameters={"rate": rate})

    @classmethod
    @documenting_options
    @naming_errors
    def init(
        cls, key: PRNGKeyArray, input_size: int, hidden_size: int, **options: Unpack[Options]
    ) -> Self:
        """LeCun's weights and zero biases. With its gate open, `a` is uniform in 0.9..0.999.

        With no recurrent matrix, this layer refuses `heads` and `recurrent_dropout`.
        """
        defaults: Options = {"init": lecun_normal(), "bias_init": zeros}
        return cls._init(key, input_size, hidden_size, {}, **defaults | options)
