"""Calls whose code is chosen when the program is lowered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jaxtyping import Array, PyTree

from cells.backends.job import Target
from cells.precision import PrecisionSettings, for_platform
from cells.transforms import sharding
from cells.transforms.batching import mapped_size
from cells.transforms.forward_mode import Tangent, plain_jvp
from cells.transforms.lowering import register_lowering


def for_target(function: Callable[..., PyTree], like: PyTree, *arguments: PyTree) -> PyTree:
    """`function(target, *arguments)`, whose results have the shapes and dtypes of `like`.

    For an exported target, `function` must use no kernel. Derivatives come from that form. Under
    `shard_map`, all arrays must vary over the same axes.
    """
    leaves, tree = jax.tree.flatten(arguments)
    results, result_tree = jax.tree.flatten(like)

    def flat(target: Target, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(target, *jax.tree.unflatten(tree, leaves)))

    call = Call(flat, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results))
    return jax.tree.unflatten(result_tree, _late_choice.bind(*leaves, call=call))


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    function: Callable[..., list[Array]]
    results: tuple[jax.ShapeDtypeStruct, ...]
    settings: PrecisionSettings = field(default_factory=PrecisionSettings.current)

    def without_kernels(self, *operands: Array) -> list[Array]:
        def run(platform: str, *operands: Array) -> list[Array]:
            return self.function(Target(platform, exported=True), *operands)

        with self.settings.restored():
            return for_platform(run, *operands)


def _result_types(first: ShapedArray, *_: ShapedArray, call: Call) -> list[ShapedArray]:
    return [sharding.type_like(first, x.shape, x.dtype) for x in call.results]


def _run(target: Target, *operands: Array, call: Call) -> list[Array]:
    return call.function(target, *operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int]]:
    size = mapped_size(operands, axes)

    def mapped(target: Target, *operands: Array) -> list[Array]:
        return jax.vmap(partial(call.function, target), tuple(axes))(*operands)

    results = tuple(jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in call.results)
    mapped_call = replace(call, function=mapped, results=results)
    return _late_choice.bind(*operands, call=mapped_call), [0] * len(results)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Tangent], *, call: Call) -> PyTree:
    pushed = plain_jvp(call.without_kernels, primals, tangents)[1]
    return _late_choice.bind(*primals, call=call), pushed


_late_choice = Primitive("late_choice")
_late_choice.multiple_results = True
_late_choice.def_impl(lambda *operands, call: call.without_kernels(*operands))
_late_choice.def_abstract_eval(_result_types)
ad.primitive_jvps[_late_choice] = _differentiate
batching.primitive_batchers[_late_choice] = _batch
register_lowering(_late_choice, _run, lambda call: call.settings)
