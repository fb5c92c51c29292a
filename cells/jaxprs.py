"""Walking through traced functions."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike

T = TypeVar("T")

# The primitives that only call another jaxpr, and the parameter that holds it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    constant: Callable[[ArrayLike], T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]],
    inlined: Collection[str] = tuple(CALLS),
) -> list[T]:
    """Evaluate `jaxpr` on values of any kind. `inputs` are its constants, then its arguments.

    `constant` turns a number into such a value, and `apply` gives an equation's results. It never
    sees the `inlined` calls, whose own equations come in their place.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Var | Literal]) -> list[T]:
        return [constant(a.val) if isinstance(a, Literal) else values[a] for a in atoms]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, read(equation.invars)
        results: Sequence[T]
        if name in inlined:
            body = equation.params[CALLS[name]]
            operands = [*map(constant, body.consts), *operands]
            results = interpret(body.jaxpr, operands, constant, apply, inlined)
        else:
            results = apply(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, each after those of its branches, loop bodies and callees."""
    for equation in jaxpr.eqns:
        for body in jaxprs_in_params(equation.params):
            yield from all_equations(body)
        yield equation
