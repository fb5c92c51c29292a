"""A state program once traced: its assignments in order, all in one dtype."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cells.precision import numpy_promotion
from nnlib.pointwise.expressions import Apply, Expr, Input, evaluate, topological_order, trace
from nnlib.pointwise.rewrites import KEEPING_BITS, rewrite
from nnlib.pointwise.rounding import apply_rounded, seal


class Assignment(NamedTuple):
    slot: str
    value: Expr


@dataclass(frozen=True, eq=False)
class Equations:
    name: str
    dtype: np.dtype
    reads: frozenset[str]
    assignments: tuple[Assignment, ...]

    @property
    def writes(self) -> list[str]:
        return list(dict.fromkeys(slot for slot, _ in self.assignments))

    def run(self, slots: Mapping[str, Array], zero: Array, *, sealed: bool) -> dict[str, Array]:
        """The written slots' new values. Unless `sealed`, they may fuse with their next use."""
        self._check_shapes({slot: value.shape for slot, value in slots.items()})
        last = dict(self.assignments)
        stored = set(last.values() if sealed else ())

        def apply(node: Apply, *operands: Any) -> Array:
            result = apply_rounded(self.dtype, zero, node, *operands)
            return seal(result, zero) if node in stored else result

        with numpy_promotion():
            values = evaluate(list(last.values()), slots, apply)
        return {
            slot: jnp.broadcast_to(jnp.asarray(new).astype(self.dtype), slots.get(slot, new).shape)
            for slot, new in zip(last, map(jnp.asarray, values), strict=True)
        }

    def _check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for slot, value in self.assignments:
            sources = {
                n.name: shapes[n.name] for n in topological_order(value) if isinstance(n, Input)
            }
            own = [shapes[slot]] if slot in shapes else []
            try:
                fits = own in ([], [jnp.broadcast_shapes(*own, *sources.values())])
            except ValueError:
                fits = False
            if not fits:
                needed = f"{slot!r} of shape {own[0]}" if own else repr(slot)
                raise ValueError(
                    f"{self.name} cannot write slot {needed} from slots of shapes {sources}: "
                    "they must broadcast, and a slot must keep its shape."
                )


def trace_equations(
    function: Callable[[Any], None], name: str, dtype: np.dtype, given: Collection[str]
) -> Equations:
    """Run `function` on a scalar for each given slot, and record what it assigns."""
    reads: set[str] = set()
    writes: list[tuple[str, Array]] = []

    def record(slots: dict[str, Array]) -> list[Array]:
        values = dict(slots)

        class Slots:
            def __getattr__(self, slot: str) -> Array:
                if slot not in values:
                    raise ValueError(f"{name} reads slot {slot!r}, which is missing.")
                reads.add(slot)
                return values[slot]

            def __setattr__(self, slot: str, value: Any) -> None:
                if jnp.ndim(value) != 0 or jnp.iscomplexobj(value):
                    raise ValueError(
                        f"{name} needs one real number for each entry of slot {slot!r}, "
                        f"but assigns {jax.typeof(value)}."
                    )
                values[slot] = jnp.asarray(value, dtype)
                writes.append((slot, values[slot]))

        function(Slots())
        return [value for _, value in writes]

    try:
        traced = trace(record, dict.fromkeys(given, jax.ShapeDtypeStruct((), dtype)))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        # JAX's message says which of the inputs the value came from.
        culprits = [slot for slot in sorted(reads) if f"[{slot!r}]" in str(error)] or sorted(reads)
        raise TypeError(
            f"{name} branches on slot {', '.join(map(repr, culprits))} in Python, or converts it, "
            "but a slot has no value until the program runs. Use jnp.where and jax.numpy."
        ) from error

    values = rewrite(traced.results, KEEPING_BITS)
    for node in topological_order(*values):
        if isinstance(node, Apply) and (node.type is None or node.type.shape != ()):
            raise ValueError(f"{name} must work entry by entry, but uses {node.op!r}.")
    assignments = (Assignment(slot, value) for (slot, _), value in zip(writes, values, strict=True))
    return Equations(name, dtype, frozenset(reads), tuple(assignments))
