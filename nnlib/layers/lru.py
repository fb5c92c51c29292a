"""The linear recurrent unit."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells.checks import Unmet, naming_errors
from cells.precision import matmul, wide_dtype, with_operand_dtype
from nnlib.layers.layer import check_init, for_each_row
from nnlib.layers.linear_functions import linear_recurrence
from nnlib.layers.sequence_layer import SequenceLayer
from nnlib.layers.sequences import Flags


class LRU(SequenceLayer):
    """Linear recurrent unit (Orvieto et al., 2023). The state is `h`, complex `[B, H]`.

        λ = exp(-exp(log_rate) + i * exp(log_phase))
        h = λ * h + exp(log_gain) * (x @ input)
        y = real(h @ output) + x @ skip

    `input` and `output` hold a complex matrix's real part, then its imaginary part. Nothing here
    is nonlinear, so put a nonlinear layer after it.

    >>> outputs, h = LRU.init(jax.random.key(0), 3, 4)(jnp.ones((2, 5, 3)))
    >>> outputs.shape, h.shape, h.dtype.name
    ((2, 5, 4), (2, 4), 'complex64')
    """

    log_rate: Float[Array, " H"]
    log_phase: Float[Array, " H"]
    log_gain: Float[Array, " H"]
    input: Float[Array, "2 D H"]
    output: Float[Array, "2 H H"]
    skip: Float[Array, "D H"]

    @classmethod
    @naming_errors
    def init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        *,
        min_radius: float = 0.9,
        max_radius: float = 0.999,
        max_phase: float = 2 * math.pi,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Draw λ uniformly from a sector of a ring. The gain `sqrt(1 - |λ|²)` keeps `h` near 1.

        Args:
            min_radius, max_radius: The bounds of `abs(λ)`, within 0..1. Nearer 1 remembers longer.
            max_phase: The angle of λ lies between 0 and this.
        """
        check_init(dtype, input_size=input_size, hidden_size=hidden_size)
        if not 0 <= min_radius <= max_radius <= 1:
            raise Unmet("0 ≤ min_radius ≤ max_radius ≤ 1", f"{min_radius} and {max_radius}")
        if not max_phase > 0:
            raise Unmet("max_phase above 0", max_phase)
        keys, wide = jax.random.split(key, 5), wide_dtype(dtype)
        eps = float(jnp.finfo(wide).eps)  # The logarithms below must be finite.
        squared = jax.random.uniform(keys[0], (hidden_size,), wide, min_radius**2, max_radius**2)
        squared = squared.clip(eps, 1 - eps)
        phase = max_phase * jax.random.uniform(keys[1], (hidden_size,), wide, eps)

        def normal(key: PRNGKeyArray, fan: int, *shape: int) -> Array:
            return jax.random.normal(key, (*shape, hidden_size), wide) / math.sqrt(fan)

        layer = cls(
            log_rate=jnp.log(-0.5 * jnp.log(squared)),
            log_phase=jnp.log(phase),
            log_gain=0.5 * jnp.log1p(-squared),
            input=normal(keys[2], 2 * input_size, 2, input_size),
            output=normal(keys[3], hidden_size, 2, hidden_size),
            skip=normal(keys[4], input_size, input_size),
        )
        return jax.tree.map(lambda leaf: leaf.astype(dtype), layer)

    @property
    def _matrix(self) -> Array:
        return self.skip

    def _zero_state(self, dtype: DTypeLike) -> Array:
        return jnp.zeros(self.hidden_size, wide_dtype(dtype, jnp.complex64))

    def _run(self, x: Array, state: Array, live: Flags, reset: Flags) -> tuple[Array, Array]:
        def times(rows: Array, weight: Array) -> Array:
            return with_operand_dtype(lambda to, a, b: matmul(a, b, to), x.dtype, rows, weight)

        def exp(weight: Array) -> Array:
            return jnp.exp(jnp.asarray(weight).astype(wide_dtype(x)))

        eigenvalues = jnp.exp(lax.complex(-exp(self.log_rate), exp(self.log_phase)))
        input = jnp.asarray(self.input).astype(wide_dtype(x))
        input *= for_each_row(exp(self.log_gain), input)
        b = lax.complex(times(x, input[0]), times(x, input[1]))
        h, state = linear_recurrence(eigenvalues, b, state, mask=live, reset=reset)
        y = times(h.real, self.output[0]) - times(h.imag, self.output[1])
        return y + times(x, jnp.asarray(self.skip)), state
