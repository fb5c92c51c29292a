"""Choosing between a kernel and plain JAX when a program is lowered.

Only then is it known whether the program is for this process and one CPU device. One that is
exported, compiled for an accelerator or partitioned gets the stand-in.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_choice = Primitive("kernel_or_stand_in")
_choice.multiple_results = True


def kernel_or(stand_in: Callable[..., Any], kernel: Callable[..., Any], *arguments: Any) -> Any:
    """`kernel(*arguments)`, or `stand_in(*arguments)`, which returns the same types."""
    leaves, tree = jax.tree.flatten(arguments)

    def flat(function: Callable[..., Any], *leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))

    results = _choice.bind(*leaves, kernel=partial(flat, kernel), stand_in=partial(flat, stand_in))
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(kernel, *arguments)), results)


def _run(*leaves: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_choice.bind, **params))(*leaves)


def _result_types(*types: Any, kernel: Any, stand_in: Any) -> list[Any]:
    return jax.make_jaxpr(kernel)(*types).out_avals


def _lower(context: Any, *leaves: Any, kernel: Any, stand_in: Any) -> Any:
    module, axes = context.module_context, context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map`.
        whole = axes.manual_axes >= set(axes.mesh.axis_names)
    else:
        whole = axes.num_devices == 1
    here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    return mlir.lower_fun(kernel if here and whole else stand_in)(context, *leaves)


def _map(leaves: Any, axes: Any, **functions: Any) -> Any:
    """The first leaf is a weight. A kernel would pack shared weights again for each member."""
    mapped = {name: jax.vmap(function, tuple(axes)) for name, function in functions.items()}
    suits_kernel = axes[0] is not None and leaves[0].size > 0
    results = _choice.bind(*leaves, **mapped) if suits_kernel else mapped["stand_in"](*leaves)
    return results, [0] * len(results)


_choice.def_impl(_run)
_choice.def_abstract_eval(_result_types)
mlir.register_lowering(_choice, _lower)
batching.primitive_batchers[_choice] = _map
