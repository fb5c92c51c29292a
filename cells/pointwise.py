"""The check that a cell's equations treat each unit on its own."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

PROBE = jax.ShapeDtypeStruct((2, 3), jnp.float32)

# Any other way of reading a neighbour passes through a value of another shape.
MIXING = frozenset(
    {"rev", "sort", "iota", "gather", "scan", "while", "fft", "transpose", "dot_general"}
    | {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "pad", "conv_general_dilated"}
)
MIXING_FAMILIES = ("reduce_", "arg", "scatter", "dynamic_", "slice", "random_")


def check_pointwise(update: Callable[..., Any], initial: Any, gates: int) -> bool:
    """Refuse an `update` that mixes units, or does not return `(memory, h)`.

    Returns whether it closes over a value that JAX is tracing, such as a learned constant.
    """
    memory = jax.tree.map(lambda _: PROBE, initial)
    traced, result = jax.make_jaxpr(update, return_shape=True)(memory, *[PROBE] * gates)
    if culprit := next(_mixing_operations(traced.jaxpr), None):
        raise ValueError(
            f"A Cell's update must be pointwise, but it mixes units or tells them apart: {culprit}."
        )
    got, needed = (jax.tree.map(lambda x: x.shape, tree) for tree in (result, (memory, PROBE)))
    if got != needed:
        raise ValueError(
            f"A Cell's update must return (memory, h), which for gates of shape {PROBE.shape} "
            f"have shapes {needed}, but it returned {got}."
        )
    return any(isinstance(value, jax.core.Tracer) for value in traced.consts)


def _mixing_operations(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = list(jaxprs_in_params(equation.params))
        for body in inner:
            yield from _mixing_operations(body)
        shapes = {getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)}
        listed = name in MIXING or name.startswith(MIXING_FAMILIES)
        if (listed and name != "reduce_precision") or shapes - {(), PROBE.shape}:
            yield name
