"""Calls whose code is chosen when the program is lowered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from cells.backends.job import Target
from cells.precision import for_platform
from cells.transforms import sharding
from cells.transforms.forward_mode import Tangent, plain_jvp


def for_target(function: Callable[..., PyTree], like: PyTree, *arguments: PyTree) -> PyTree:
    """`function(target, *arguments)`, whose results have the shapes and dtypes of `like`.

    For an exported target it must use no kernel, and that form gives the derivatives. Under
    `shard_map`, all arrays must vary over the same axes.
    """
    leaves, tree = jax.tree.flatten(arguments)
    results, result_tree = jax.tree.flatten(like)

    def flat(target: Target, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(target, *jax.tree.unflatten(tree, leaves)))

    call = Call(flat, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results))
    return jax.tree.unflatten(result_tree, late_choice_p.bind(*leaves, call=call))


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    function: Callable[..., list[Array]]
    results: tuple[jax.ShapeDtypeStruct, ...]
    x64: bool = field(default_factory=lambda: jax.config.values["jax_enable_x64"])

    def without_kernels(self, *operands: Array) -> list[Array]:
        return for_platform(
            lambda on, *xs: self.function(Target(on, exported=True), *xs), *operands
        )


def _result_types(first: ShapedArray, *_: ShapedArray, call: Call) -> list[ShapedArray]:
    return [sharding.type_like(first, x.shape, x.dtype) for x in call.results]


def _lower(
    platform: str | None, context: mlir.LoweringRuleContext, *operands: mlir.Value, call: Call
) -> Sequence[mlir.Value]:
    run = partial(call.function, sharding.lowering_target(context, platform))
    plain = jax.tree.map(lambda x: ShapedArray(x.shape, x.dtype), context.avals_in)
    with jax.enable_x64(call.x64), jax.disable_jit(False):
        return mlir.lower_fun(run)(context.replace(avals_in=plain), *operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    def mapped(target: Target, *operands: Array) -> list[Array]:
        return jax.vmap(partial(call.function, target), tuple(axes))(*operands)

    results = tuple(jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in call.results)
    mapped_call = replace(call, function=mapped, results=results)
    return late_choice_p.bind(*operands, call=mapped_call), [0] * len(results)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Tangent], *, call: Call) -> PyTree:
    pushed = plain_jvp(call.without_kernels, primals, tangents)[1]
    return late_choice_p.bind(*primals, call=call), pushed


late_choice_p = Primitive("late_choice")
late_choice_p.multiple_results = True
late_choice_p.def_impl(lambda *operands, call: call.without_kernels(*operands))
late_choice_p.def_abstract_eval(_result_types)
ad.primitive_jvps[late_choice_p] = _differentiate
batching.primitive_batchers[late_choice_p] = _batch
for _platform in None, "cpu":
    mlir.register_lowering(late_choice_p, partial(_lower, _platform), platform=_platform)
