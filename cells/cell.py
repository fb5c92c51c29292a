"""A recurrent cell as a few pointwise equations, which every back end can run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import cloudpickle
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells.activations import ACTIVATIONS
from cells.checks import Unmet, naming_errors
from cells.pointwise import check_pointwise

Memory: TypeAlias = PyTree  # One array, or a tuple of them.
Gate = Callable[[int], Array]  # Makes the activated gate of that number.
Pullback = Callable[[tuple[Memory, Array]], tuple[Memory | Array, ...]]


@dataclass(frozen=True, init=False)
class Cell:
    """The equations `memory, h = update(memory, *gates, **parameters)`, for one step of each unit.

        gate[j] = gates[j](x @ w[j] + h @ u[j] + b[j])

    Args:
        update: Pointwise, so that no unit reads another.
        gates: Each gate's activation: "sigmoid", "tanh", "relu", "hard_sigmoid",
            "keras2_hard_sigmoid" or None.
        inputs: The numbers of the gates that get `x @ w`; by default all.
        recurrent: Those of the gates that get `h @ u`; by default all. With none, there is no `u`.
        initial: What the memory starts from. A tuple makes `memory` a tuple of that many arrays.
        backward: A function that takes the arguments of `update`, and returns the function from
            `(d_memory, d_h)` to `(d_memory, *d_gates, *d_parameters)`. By default it is derived.
        parameters: The name and the initializer of each learned vector `[H]`, which `update` gets
            as a keyword.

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
    parameters: tuple[tuple[str, Callable[..., Array]], ...] = field(compare=False)
    parameter_ids: tuple[tuple[str, int], ...]  # Compared instead, so a copy equals the cell.
    products: tuple[tuple[int, ...], ...]  # The gates of each recurrent product. The first reads h.
    holds_tracer: bool  # These two are the `Findings` of `check_pointwise`.
    h_is_memory: bool

    # Whether gates need be exact only to 1e-7 absolutely. Taking a gate's logarithm needs more.
    tolerates_rounded_gates: ClassVar[bool] = False

    @naming_errors
    def __init__(
        self,
        update: Callable[..., tuple[Memory, Array]],
        gates: Sequence[str | None],
        inputs: Sequence[int] | None = None,
        recurrent: Sequence[int] | None = None,
        initial: float | Sequence[float] = 0.0,
        backward: Callable[..., Pullback] | None = None,
        parameters: Mapping[str, Callable[..., Array]] | None = None,
    ) -> None:
        if not gates or any(name not in list(ACTIVATIONS) for name in gates):
            raise Unmet(f"gates drawn from {list(ACTIVATIONS)}", repr(gates))
        vars(self).update(
            update=update,
            gates=tuple(gates),
            inputs=_gate_numbers("inputs", inputs, len(gates), fewest=1),
            recurrent=_gate_numbers("recurrent", recurrent, len(gates), fewest=0),
            initial=_initial_values(initial),
            backward=backward,
            parameters=_initializers(parameters),
        )
        vars(self).update(parameter_ids=tuple((name, id(init)) for name, init in self.parameters))
        found = check_pointwise(update, self.initial, len(gates), list(dict(self.parameters)))
        vars(self).update(found._asdict(), products=(self.recurrent,) if self.recurrent else ())

    def __repr__(self) -> str:
        return f"Cell({getattr(self.update, '__name__', 'update')}, gates={self.gates})"

    def __getstate__(self) -> dict[str, object]:
        """JAX's initializers are closures, which `pickle` alone refuses."""
        return vars(self) | {"parameters": cloudpickle.dumps(self.parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, parameters=cloudpickle.loads(state["parameters"]))

    @property
    def initial_state(self) -> tuple[float, float | tuple[float, ...]]:
        """The numbers that `(h, memory)` start from, and return to at a reset."""
        return 0.0, self.initial

    def run(
        self, update: Callable, memory: Memory, gate: Gate, parameters: dict[str, Array]
    ) -> tuple[Memory, Array]:
        """Call `update`, which is this cell's, perhaps with its backward pass attached."""
        return update(memory, *map(gate, range(len(self.gates))), **parameters)

    def pullback(self, memory: Memory, *gates: Array) -> Pullback:
        """The function from one step's `(d_memory, d_h)` to `(d_memory, *d_gates)`."""
        if self.backward is None:
            return jax.vjp(self.update, memory, *gates)[1]
        return self.backward(memory, *gates)


class BuiltInCell(Cell):
    """The LSTM or the GRU, as a `Cell` with a hand-written backward pass."""

    tolerates_rounded_gates = True


class StagedCell(BuiltInCell):
    """A cell whose gates depend on each other, so that `update(memory, gate)` asks for each."""

    def __init__(
        self,
        update: Callable[..., tuple[Array, Array]],
        gates: Sequence[str | None],
        products: tuple[tuple[int, ...], ...],
        h_is_memory: bool = False,
    ) -> None:
        super().__init__(lambda memory, *_: (memory, memory), gates)
        vars(self).update(update=update, products=products, h_is_memory=h_is_memory)

    def run(
        self, update: Callable, memory: Memory, gate: Gate, parameters: dict[str, Array]
    ) -> tuple[Memory, Array]:
        return update(memory, gate)


def by_gate(gates: Sequence[int], joined: Array) -> dict[int, Array]:
    """Cut the last axis into equal parts, numbered by the gates that they belong to."""
    return dict(zip(gates, jnp.split(joined, len(gates), axis=-1), strict=True))


join = partial(jnp.concatenate, axis=-1)


def _gate_numbers(
    name: str, chosen: Sequence[int] | None, count: int, fewest: int
) -> tuple[int, ...]:
    if chosen is None:
        return tuple(range(count))
    if len(chosen) < fewest or list(chosen) != [j for j in range(count) if j in chosen]:
        needed = f"{name} to list {fewest} or more of the gates 0..{count - 1} in increasing order"
        raise Unmet(needed, repr(chosen))
    return tuple(chosen)


def _initializers(parameters: object) -> tuple[tuple[str, Callable[..., Array]], ...]:
    if parameters is None:
        return ()
    if not isinstance(parameters, Mapping) or not all(
        isinstance(name, str) and callable(init) for name, init in parameters.items()
    ):
        raise Unmet("parameters to map names to initializers", repr(parameters), TypeError)
    return tuple(parameters.items())


def _initial_values(initial: object) -> float | tuple[float, ...]:
    if isinstance(initial, Real):
        return float(initial)
    if isinstance(initial, Sequence) and initial and all(isinstance(x, Real) for x in initial):
        return tuple(map(float, initial))
    raise Unmet("initial to be a number or a tuple of them", repr(initial))
