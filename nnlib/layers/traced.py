"""Functions as arguments of `jax.jit`, identified by what they compute.

As a static argument, a step function would be compiled with the weights that it saw first, and
would go on using them after the user's `model = train(model)`. A new lambda would compile anew.
So each call traces the function, passes the arrays it closes over as arguments, and looks the
compiled loop up by the traced equations.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.tree_util import Partial
from jax.typing import ArrayLike

from cells.jaxprs import interpret


@dataclasses.dataclass(frozen=True)
class _Equations:
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable
    results: Any

    def __call__(self, constants: list[Any], *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.results, results)


def trace(function: Callable[..., Any], *args: Any) -> tuple[Partial, Any]:
    """`function` as a pytree that takes arguments shaped like `args`, and its results' shapes."""
    # JAX remembers the trace of a function that it has met, so show it a new one.
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    equations = _Equations(closed.jaxpr, _fingerprint(closed.jaxpr), jax.tree.structure(shapes))
    return Partial(equations, list(closed.consts)), shapes


def _fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal only for equal computations. Nested ones count as equal if they are one object."""
    equations: list[Hashable] = []

    def constant(value: ArrayLike) -> Hashable:
        if isinstance(value, jax.Array) or np.ndim(value):
            return id(value)
        return jax.typeof(value), np.asarray(value).tobytes()

    def record(equation: JaxprEqn, operands: list[Hashable]) -> list[Hashable]:
        equations.append((equation.primitive, tuple(equation.params.items()), *operands))
        return [(len(equations), n, result.aval) for n, result in enumerate(equation.outvars)]

    inputs: list[Hashable] = list(enumerate(v.aval for v in [*jaxpr.constvars, *jaxpr.invars]))
    # Derivative rules are new objects in every trace, so this serves no derivative.
    results = interpret(jaxpr, inputs, constant, record, ["custom_jvp_call", "custom_vjp_call"])
    return tuple(inputs), tuple(equations), tuple(results)
