"""The check that a cell's equations treat each unit on its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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


class Findings(NamedTuple):
    holds_tracer: bool  # It closes over a value that JAX is tracing, such as a learned constant.
    h_is_memory: bool


def check_pointwise(
    update: Callable[..., PyTree], initial: PyTree, gates: int, parameters: Sequence[str]
) -> Findings:
    """Refuse an `update` that mixes units, or does not return `(memory, h)`."""
    memory, named = jax.tree.map(lambda _: PROBE, initial), dict.fromkeys(parameters, PROBE)
    traced, result = jax.make_jaxpr(update, return_shape=True)(memory, *[PROBE] * gates, **named)
    if culprit := next(filter(_mixes_units, all_equations(traced.jaxpr)), None):
        raise Unmet(
            "update to be pointwise",
            f"one that mixes units or tells them apart: {culprit.primitive.name}",
        )
    got, needed = (jax.tree.map(lambda x: x.shape, tree) for tree in (result, (memory, PROBE)))
    if got != needed:
        shapes = f"which for gates of shape {PROBE.shape} have shapes {needed}"
        raise Unmet(f"update to return (memory, h), {shapes}", got)
    *memories, h = traced.jaxpr.outvars
    holds_tracer = any(isinstance(value, jax.core.Tracer) for value in traced.consts)
    return Findings(holds_tracer, any(h is part for part in memories))


def _mixes_units(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    shapes = {getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)}
    listed = name in MIXING or name.startswith(MIXING_FAMILIES)
    return (listed and name != "reduce_precision") or bool(shapes - {(), PROBE.shape})
