"""Primitives whose code is traced only when the program is lowered, and its target is known."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array

from cells.precision import PrecisionSettings
from cells.transforms import sharding


def register_lowering(
    primitive: Primitive,
    run: Callable[..., list[Array]],
    settings_of: Callable[..., PrecisionSettings],
) -> None:
    """Lower `primitive` as `run(target, *operands, **params)`, under `settings_of(**params)`."""

    def lower(
        platform: str | None,
        context: mlir.LoweringRuleContext,
        *operands: mlir.Value,
        **params: object,
    ) -> Sequence[mlir.Value]:
        code = partial(run, sharding.lowering_target(context, platform), **params)
        without_mesh = jax.tree.map(lambda x: ShapedArray(x.shape, x.dtype), context.avals_in)
        with settings_of(**params).restored(), jax.disable_jit(False):
            return mlir.lower_fun(code)(context.replace(avals_in=without_mesh), *operands)

    # With a rule for each platform, JAX lowers a program for several of them once for each.
    for platform in None, "cpu", "cuda":
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
