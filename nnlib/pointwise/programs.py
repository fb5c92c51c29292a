"""State programs: equations that evaluate numbers at once, or compile to a typed program."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from cells.checks import is_integer
from nnlib.pointwise.equations import Equations, trace_equations
from nnlib.pointwise.printing import listing
from nnlib.pointwise.rounding import opaque_zero


class StateProgram:
    """Equations over named slots. Made by `state_program`."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        functools.update_wrapper(self, function)
        self.name: str = getattr(function, "__name__", "The state program")
        self._trace = functools.cache(functools.partial(trace_equations, function, self.name))

    def __repr__(self) -> str:
        return f"<state program {self.name}>"

    def __call__(self, /, **slots: ArrayLike) -> dict[str, Array]:
        """The new values of the written slots. The arrays, which must agree, set the dtype."""
        typed = [jnp.result_type(value) for value in slots.values() if not _is_number(value)]
        floating = [dtype for dtype in typed if jnp.issubdtype(dtype, jnp.floating)]
        dtype = max(floating, key=floating.count, default=jnp.result_type(float))
        return _run(self.equations(dtype, slots), slots)

    def compile(self, dtype: DTypeLike, /, **positions: int) -> "CompiledProgram":
        """The program in `dtype`, as a function of a sequence that has each slot at its position.

        That function returns the sequence as a tuple, with the written slots replaced.
        """
        equations = self.equations(dtype, positions)
        for slot in equations.writes:
            if slot not in positions:
                raise ValueError(f"{self.name} writes slot {slot!r}, which is missing.")
        holders: dict[int, str] = {}
        for slot, position in positions.items():
            if not is_integer(position) or position < 0:
                raise ValueError(
                    f"{self.name} needs a non-negative integer position for slot {slot!r}, "
                    f"but got {position!r}."
                )
            other = holders.setdefault(position, slot)
            if other != slot and {slot, other} & set(equations.writes):
                raise ValueError(
                    f"{self.name} needs a written slot to have a position of its own, "
                    f"but {other!r} and {slot!r} share position {position}."
                )
        return CompiledProgram(equations, positions)

    def equations(
        self, dtype: DTypeLike, slots: Collection[str], optional: Collection[str] = ()
    ) -> Equations:
        """The assignments in `dtype`. They must use all of `slots`, and may use `optional`."""
        dtype = np.dtype(dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"{self.name} needs a floating dtype, but got {dtype}.")
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"{self.name} can work in {dtype} only with jax_enable_x64 set.")
        equations = self._trace(dtype, frozenset({*slots, *optional}))
        known = equations.reads.union(equations.writes)
        for slot in slots:
            if slot not in known:
                raise ValueError(f"{self.name} has no slot {slot!r}; it has {sorted(known)}.")
        return equations


@dataclass(frozen=True, eq=False, repr=False)
class CompiledProgram:
    """Maps a state to a tuple with the written positions replaced. Prints as its assignments."""

    equations: Equations
    positions: Mapping[str, int]

    def __call__(self, state: Sequence[Any]) -> tuple[Any, ...]:
        for slot, position in self.positions.items():
            if position >= len(state):
                raise ValueError(
                    f"{self.equations.name} has slot {slot!r} at position {position}, "
                    f"but the state has length {len(state)}."
                )
        written = _run(self.equations, {slot: state[at] for slot, at in self.positions.items()})
        replaced = {self.positions[slot]: value for slot, value in written.items()}
        return tuple(replaced.get(position, old) for position, old in enumerate(state))

    def __repr__(self) -> str:
        slots = ", ".join(f"{slot}={position}" for slot, position in self.positions.items())
        return "\n    ".join([f"{self.equations.name}({slots}):", *listing(self.equations)])


def state_program(function: Callable[[Any], None]) -> StateProgram:
    """Make a program of `function(s)`, which reads and assigns the attributes of `s`.

    Assignments run in order, entry by entry, and every operation rounds separately.

    >>> @nn.state_program
    ... def average(s):
    ...     s.mean = s.mean + s.weight * (s.sample - s.mean)
    >>> print(average(mean=1.0, sample=3.0, weight=0.25)["mean"])
    1.5
    >>> average.compile(jnp.float16, mean=0, sample=1, weight=2)
    average(mean=0, sample=1, weight=2):
        mean: float16 = mean + weight * (sample - mean)
    """
    return StateProgram(function)


def _is_number(value: Any) -> bool:
    """Whether `value` is a Python number, or what `jit` makes of one."""
    return isinstance(value, int | float) or (
        getattr(value, "weak_type", False) and value.ndim == 0 and not jnp.iscomplexobj(value)
    )


def _run(equations: Equations, slots: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {}
    for slot, value in slots.items():
        found = value.dtype if isinstance(value, jax.Array | np.ndarray | np.generic) else None
        if isinstance(value, int | float):
            value = np.asarray(value, equations.dtype)
        elif not _is_number(value) and (found is None or jnp.result_type(found) != equations.dtype):
            raise TypeError(
                f"{equations.name} needs slot {slot!r} to be a number or an array of "
                f"{equations.dtype}, but got {type(value).__name__ if found is None else found}."
            )
        arrays[slot] = value
    written = _run_jitted(equations, arrays)
    return {slot: written[slot] for slot in equations.writes}


@functools.partial(jax.jit, static_argnums=0)
def _run_jitted(equations: Equations, slots: dict[str, Array]) -> dict[str, Array]:
    typed = {slot: jnp.asarray(x, equations.dtype) for slot, x in slots.items()}
    return equations.run(typed, opaque_zero(), sealed=True)
