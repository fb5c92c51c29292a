"""The check that a cell's equations treat each unit on its own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import PyTree

from cells.checks import Unmet
from cells.jaxprs import all_equations

PROBE = jax.ShapeDtypeStruct((2, 3), jnp.float32)

# Any other way of reading a neighbour passes through a value of another shape.
MIXING = frozenset(
    {"rev", "sort", "iota", "gather", "scan", "while", "fft", "transpose", "dot_general"}
    | {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "pad", "conv_general_dilated"}
)
MIXING_FAMILIES = ("reduce_", "arg", "scatter", "dynamic_", "slice", "random_")


def check_pointwise(update: Callable[..., PyTree], initial: PyTree, gates: int) -> bool:
    """Refuse an `update` that mixes units, or does not return `(memory, h)`.

    Returns whether it closes over a value that JAX is tracing, such as a learned constant.
    """
    memory = jax.tree.map(lambda _: PROBE, initial)
    traced, result = jax.make_jaxpr(update, return_shape=True)(memory, *[PROBE] * gates)
    if culprit := next(filter(_mixes_units, all_equations(traced.jaxpr)), None):
        raise Unmet(
            "update to be pointwise",
            f"one that mixes units or tells them apart: {culprit.primitive.name}",
        )
    got, needed = (jax.tree.map(lambda x: x.shape, tree) for tree in (result, (memory, PROBE)))
    if got != needed:
        shapes = f"which for gates of shape {PROBE.shape} have shapes {needed}"
        raise Unmet(f"update to return (memory, h), {shapes}", got)
    return any(isinstance(value, jax.core.Tracer) for value in traced.consts)


def _mixes_units(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    shapes = {getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)}
    listed = name in MIXING or name.startswith(MIXING_FAMILIES)
    return (listed and name != "reduce_precision") or bool(shapes - {(), PROBE.shape})
