"""The one JAX primitive behind every recurrence, and its rules.

Tracing, `vmap` and derivatives only rewrite which `Pass` runs on which arrays. A back end is chosen
and traced once, when the program is lowered and its target is known.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.interpreters.batching import primitive_batchers
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from cells.backends.job import Job, Result, Target, Wanted
from cells.transforms import batching, sharding
from cells.transforms.forward_mode import Tangent, linearize, plain_jvp
from cells.transforms.lowering import register_lowering
from cells.transforms.passes import Pass


def bind(plan: Pass, job: Job, *rest: PyTree) -> PyTree:
    """Run a pass. Under `shard_map`, all arrays must vary over the same axes."""
    leaves, tree = jax.tree.flatten((job, *rest))
    results = _recurrence.bind(*leaves, plan=plan, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(_member_types(plan, job)), results)


def _member_types(plan: Pass, job: Job) -> PyTree:
    def one_member(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[plan.depth :], x.dtype)

    return plan.result_types(jax.tree.map(one_member, job))


def _result_types(*types: ShapedArray, plan: Pass, tree: PyTreeDef) -> list[ShapedArray]:
    job, members = jax.tree.unflatten(tree, types)[0], batching.members(types, plan.depth)
    results = jax.tree.leaves(_member_types(plan, job))
    return [sharding.type_like(job.x, members + x.shape, x.dtype) for x in results]


@partial(jax.jit, static_argnames=("plan", "tree"))
def _compiled(*leaves: Array, plan: Pass, tree: PyTreeDef) -> list[Array]:
    return _recurrence.bind(*leaves, plan=plan, tree=tree)


def _run_eagerly(*leaves: Array, plan: Pass, tree: PyTreeDef) -> list[Array]:
    """Only lowering chooses a back end, so a pass is compiled even under `disable_jit`."""
    with jax.disable_jit(False):
        return _compiled(*leaves, plan=plan, tree=tree)


def _run(target: Target, *leaves: Array, plan: Pass, tree: PyTreeDef) -> list[Array]:
    """Run each member's pass on the back end that `target` gets."""
    job, *rest = jax.tree.unflatten(tree, leaves)
    models, members = (batching.members(each, plan.depth) for each in (job.weights, leaves))
    one_member = partial(plan.run, target, models != members)
    return jax.tree.leaves(batching.over_members(one_member, plan.depth, job, *rest))


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, plan: Pass, tree: PyTreeDef
) -> tuple[list[Array], list[int]]:
    """Fold the members into the batch where that is possible, and else give them an axis."""
    size = batching.mapped_size(leaves, axes)
    job, job_axes = jax.tree.unflatten(tree, leaves)[0], jax.tree.unflatten(tree, axes)[0]
    if plan.kind != "backward" and batching.can_fold(job_axes) and size != 0:
        outputs, *rest = jax.tree.leaves(bind(plan, batching.fold(job, job_axes, size, plan.depth)))
        # The last state is batch first. What is saved has time, or segments, before the batch.
        parts = len(jax.tree.leaves(job.state))
        batch_axes = [job.time.batch_axis] + [0] * parts + [1] * (len(rest) - parts)
        axes = [plan.depth + axis for axis in batch_axes]
        return list(map(partial(batching.unfold, size=size), [outputs, *rest], axes)), axes

    leaves = list(map(batching.with_member_axis, leaves, axes))
    plan = replace(plan, depth=plan.depth + 1)
    if size == 0:
        types = _result_types(*map(jax.typeof, leaves), plan=plan, tree=tree)
        return [ad.zeros_like_aval(each) for each in types], [0] * len(types)
    results = _recurrence.bind(*leaves, plan=plan, tree=tree)
    return results, [0] * len(results)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, plan: Pass, tree: PyTreeDef
) -> tuple[list[Array], list[Tangent]]:
    """A first gradient is the hand-written one. Every other derivative is the reference's."""
    arguments = jax.tree.unflatten(tree, primals)
    reference = partial(batching.over_members, plan.run_reference, plan.depth)
    if plan.kind == "infer":
        results, pushed = linearize(partial(_with_gradient, plan), reference, arguments, tangents)
        return jax.tree.leaves(results), jax.tree.leaves(pushed)
    results = _recurrence.bind(*primals, plan=plan, tree=tree)
    pushed = jax.tree.leaves(plain_jvp(reference, arguments, tangents)[1])
    saved = results[len(pushed) :]
    return results, pushed + [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in saved]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(plan: Pass, job: Job) -> Result:
    return bind(plan, job)


def _forward_rule(plan: Pass, marked: Job) -> tuple[Result, PyTree]:
    job, perturbed = (jax.tree.map(attrgetter(name), marked) for name in ("value", "perturbed"))
    result, saved = bind(replace(plan, kind="forward"), job)
    wanted = Wanted(any(jax.tree.leaves(perturbed.weights)), bool(perturbed.x))
    return result, (wanted, job, None if plan.remat else result[0], saved)


def _backward_rule(plan: Pass, residuals: PyTree, cotangents: Result) -> tuple[Job]:
    wanted, job, *saved = residuals
    gradients = bind(replace(plan, kind="backward", wanted=wanted), job, *saved, cotangents)
    d_weights, d_x, d_state = (
        None if d is None else jax.tree.map(batching.sum_over_sharing_members, d, arrays)
        for d, arrays in zip(gradients, job.differentiable, strict=True)
    )
    return (jax.tree.map(lambda _: None, job).with_differentiable((d_weights, d_x, d_state)),)


_with_gradient.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)

_recurrence = Primitive("recurrence")
_recurrence.multiple_results = True
_recurrence.def_impl(_run_eagerly)
_recurrence.def_abstract_eval(_result_types)
ad.primitive_jvps[_recurrence] = _differentiate
primitive_batchers[_recurrence] = _batch
register_lowering(_recurrence, _run, lambda plan, tree: plan.settings)
