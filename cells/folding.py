"""Making `vmap` over inputs cost no more than a larger batch.

Left to itself, `vmap` of a `custom_vjp` builds the weights' gradient once for each example and only
then sums them, and the back ends would tune themselves to the batch that they see, often 1.
`custom_vmap` has no reverse mode, so this is a primitive that expands when it is differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cells.job import Job, Result

_recur = Primitive("recur")
_recur.multiple_results = True


def foldable(run: Callable[[Job], Result], job: Job, batch_axis: int) -> Result:
    """`run(job)`, where `run` is hashable and treats each sequence on its own."""
    leaves, tree = jax.tree.flatten(job)
    outputs, *state = _recur.bind(*leaves, run=run, tree=tree, batch_axis=batch_axis)
    return outputs, jax.tree.unflatten(jax.tree.structure(job.state), state)


def _expand(*leaves: Any, run: Any, tree: Any, batch_axis: int) -> list[Any]:
    return jax.tree.leaves(run(jax.tree.unflatten(tree, leaves)))


def _result_types(*types: Any, run: Any, tree: Any, batch_axis: int) -> list[Any]:
    job = jax.tree.unflatten(tree, types)
    state = jax.tree.leaves(job.state)
    return [job.x.update(shape=(*job.x.shape[:2], state[0].shape[1])), *state]


def _differentiate(primals: Any, tangents: Any, **params: Any) -> Any:
    """Leaves without a tangent stay constants, so that a back end can skip their gradients."""
    moving = {n: tangent for n, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def expand(moved: dict[int, Any]) -> list[Any]:
        return _expand(*(moved.get(n, primal) for n, primal in enumerate(primals)), **params)

    return jax.jvp(expand, [{n: primals[n] for n in moving}], [moving])


def _fold(leaves: Any, axes: Any, **params: Any) -> Any:
    tree, batch_axis = params["tree"], params["batch_axis"]
    job, mapped = jax.tree.unflatten(tree, leaves), jax.tree.unflatten(tree, axes)
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    if jax.tree.leaves(mapped.weights) or size == 0:
        results = jax.vmap(partial(_expand, **params), tuple(axes))(*leaves)
        return results, [0] * len(results)

    def merge(target: int, x: Any, axis: int | None) -> Any:
        if axis is None:
            x, axis = jnp.broadcast_to(x, (size, *x.shape)), 0
        return jax.lax.collapse(jnp.moveaxis(x, axis, target), target, target + 2)

    def merged(field: str, target: int) -> Any:
        return jax.tree.map(partial(merge, target), getattr(job, field), getattr(mapped, field))

    targets = {"x": batch_axis, "live": batch_axis, "keep": batch_axis, "state": 0, "h_scale": 0}
    job = job._replace(**{field: merged(field, target) for field, target in targets.items()})
    results = jax.tree.leaves(foldable(params["run"], job, batch_axis))
    result_axes = [batch_axis] + [0] * (len(results) - 1)
    return [
        x.reshape(*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :])
        for x, axis in zip(results, result_axes, strict=True)
    ], result_axes


_recur.def_impl(_expand)
_recur.def_abstract_eval(_result_types)
mlir.register_lowering(_recur, mlir.lower_fun(_expand))
ad.primitive_jvps[_recur] = _differentiate
batching.primitive_batchers[_recur] = _fold
