"""A recurrent cell as a few pointwise equations, which every back end can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells.activations import ACTIVATIONS
from cells.checks import Unmet, naming_errors
from cells.pointwise import check_pointwise

Memory: TypeAlias = PyTree  # One array, or a tuple of them.
Pullback = Callable[[tuple[Memory, Array]], tuple[Memory | Array, ...]]


@dataclass(frozen=True, init=False)
class Cell:
    """The equations `memory, h = update(memory, *gates)`, for one step of each unit.

        gate[j] = gates[j](x @ w[j] + h @ u[j] + b[j])

    Args:
        update: Pointwise, so that no unit reads another.
        gates: Each gate's activation: "sigmoid", "tanh" or None.
        inputs: The gates that get `x @ w`; by default all.
        recurrent: The gates that get `h @ u`; by default all.
        initial: What the memory starts from. A tuple makes `memory` a tuple of that many arrays.
        backward: `backward(memory, *gates)` returns the function from `(d_memory, d_h)` to
            `(d_memory, *d_gates)`. By default it is derived from `update`.

    >>> def update(memory, forget, candidate):
    ...     memory = forget * memory + (1 - forget) * candidate
    ...     return memory, memory
    >>> Cell(update, gates=("sigmoid", "tanh"))
    Cell(update, gates=('sigmoid', 'tanh'))
    """

    update: Callable[..., tuple[Memory, Array]]
    gates: tuple[str | None, ...]
    inputs: tuple[int, ...]
    recurrent: tuple[int, ...]
    initial: float | tuple[float, ...]
    backward: Callable[..., Pullback] | None
    holds_tracer: bool

    @naming_errors
    def __init__(
        self,
        update: Callable[..., tuple[Memory, Array]],
        gates: Sequence[str | None],
        inputs: Sequence[int] | None = None,
        recurrent: Sequence[int] | None = None,
        initial: float | Sequence[float] = 0.0,
        backward: Callable[..., Pullback] | None = None,
    ) -> None:
        if not gates or any(name not in ACTIVATIONS for name in gates):
            raise Unmet(f"gates drawn from {list(ACTIVATIONS)}", repr(gates))
        vars(self).update(
            update=update,
            gates=tuple(gates),
            inputs=_gate_numbers("inputs", inputs, len(gates)),
            recurrent=_gate_numbers("recurrent", recurrent, len(gates)),
            initial=_initial_values(initial),
            backward=backward,
        )
        vars(self).update(holds_tracer=check_pointwise(update, self.initial, len(gates)))

    def __repr__(self) -> str:
        return f"Cell({getattr(self.update, '__name__', 'update')}, gates={self.gates})"

    @property
    def initial_state(self) -> tuple[float, float | tuple[float, ...]]:
        """The numbers that `(h, memory)` start from, and return to at a reset."""
        return 0.0, self.initial

    def pullback(self, memory: Memory, *gates: Array) -> Pullback:
        """The function from one step's `(d_memory, d_h)` to `(d_memory, *d_gates)`."""
        if self.backward is None:
            return jax.vjp(self.update, memory, *gates)[1]
        return self.backward(memory, *gates)


def by_gate(gates: Sequence[int], joined: Array) -> dict[int, Array]:
    """Cut the last axis into equal parts, numbered by the gates that they belong to."""
    return dict(zip(gates, jnp.split(joined, len(gates), axis=-1), strict=True))


join = partial(jnp.concatenate, axis=-1)


def _gate_numbers(name: str, chosen: Sequence[int] | None, count: int) -> tuple[int, ...]:
    if chosen is None:
        return tuple(range(count))
    if not chosen or list(chosen) != [j for j in range(count) if j in chosen]:
        needed = f"{name} to list one or more of the gates 0..{count - 1} in increasing order"
        raise Unmet(needed, repr(chosen))
    return tuple(chosen)


def _initial_values(initial: object) -> float | tuple[float, ...]:
    if isinstance(initial, Real):
        return float(initial)
    if isinstance(initial, Sequence) and initial and all(isinstance(x, Real) for x in initial):
        return tuple(map(float, initial))
    raise Unmet("initial to be a number or a tuple of them", repr(initial))
