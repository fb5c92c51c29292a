"""Forward mode for functions whose backward pass is a `jax.custom_vjp`, which JAX alone refuses.

The results' tangents come from one linear primitive. Evaluated, it is the JVP of a reference
function that computes the same thing. Transposed, as `grad` does, it is the hand-written rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import jax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from cells.precision import PrecisionSettings

Function = TypeVar("Function", bound=Callable[..., PyTree])
Flat = Callable[..., list[Array]]  # Takes arrays, and returns a list of them.
Tangent = Array | ad.Zero | SymbolicZero


def with_forward_mode(fast: Function, reference: Function) -> Function:
    """`fast`, which holds a `custom_vjp`, in a form that has forward mode too.

    Both take pytrees of arrays and return one, and close over nothing that is traced. Their
    derivatives are traced under the precision settings that hold now.
    """

    @PrecisionSettings.current().restored()
    def rule(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        return linearize(fast, reference, primals, jax.tree.leaves(tangents))

    # `scan` can inline the function and drop its rule. The reference is still differentiable then.
    both = jax.custom_jvp(lambda *primals: reference(*primals))
    both.defjvp(rule, symbolic_zeros=True)
    return both  # type: ignore[return-value]


def linearize(
    fast: Callable[..., PyTree],
    reference: Callable[..., PyTree],
    primals: Sequence[PyTree],
    tangents: Sequence[Tangent],
) -> tuple[PyTree, PyTree]:
    """A JVP rule's results. `tangents` has an entry, perhaps a symbolic zero, for each leaf."""
    moving = _moving(tangents)
    results, pullback = jax.vjp(*_of_moving(fast, primals, moving))
    known, tree = jax.tree.flatten((primals, pullback))  # A pullback is a pytree of its residuals.
    flat_results, result_tree = jax.tree.flatten(results)
    count, settings = len(known), PrecisionSettings.current()

    @settings.restored()
    def push(*operands: Array) -> list[Array]:
        function, moved = _of_moving(
            reference, jax.tree.unflatten(tree, operands[:count])[0], moving
        )
        return jax.tree.leaves(jax.jvp(function, [moved], [list(operands[count:])])[1])

    @settings.restored()
    def pull(*operands: Array) -> list[Array]:
        pullback = jax.tree.unflatten(tree, operands[:count])[1]
        return pullback(jax.tree.unflatten(result_tree, operands[count:]))[0]

    types = tuple(jax.typeof(result).to_tangent_aval() for result in flat_results)
    linear = _LinearMap(push, pull, count, types)
    pushed = _tangent.bind(*known, *(tangents[n] for n in moving), linear=linear)
    return results, jax.tree.unflatten(result_tree, pushed)


def plain_jvp(
    function: Callable[..., PyTree], primals: Sequence[PyTree], tangents: Sequence[Tangent]
) -> tuple[PyTree, PyTree]:
    """`jax.jvp`, for tangents as `linearize` takes them."""
    moving = _moving(tangents)
    function, moved = _of_moving(function, primals, moving)
    return jax.jvp(function, [moved], [[tangents[n] for n in moving]])


def _moving(tangents: Sequence[Tangent]) -> list[int]:
    """Which leaves have a tangent. The others stay constants, so that rules can skip them."""
    return [
        n
        for n, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero | SymbolicZero) and tangent.dtype != jax.dtypes.float0
    ]


def _of_moving(
    function: Callable[..., PyTree], primals: Sequence[PyTree], moving: Sequence[int]
) -> tuple[Callable[[list[Array]], PyTree], list[Array]]:
    """`function` as a function of a list of the `moving` leaves, and that list."""
    leaves, tree = jax.tree.flatten(primals)

    def of_moving(moved: list[Array]) -> PyTree:
        new = dict(zip(moving, moved, strict=True))
        return function(*jax.tree.unflatten(tree, [new.get(n, x) for n, x in enumerate(leaves)]))

    return of_moving, [leaves[n] for n in moving]


@dataclass(frozen=True, eq=False, repr=False)
class _LinearMap:
    """A map that is linear in all but its first `known` operands, which both directions take."""

    push: Flat
    pull: Flat
    known: int
    result_types: tuple[ShapedArray, ...]


def _push(*operands: Array, linear: _LinearMap) -> list[Array]:
    return linear.push(*operands)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: _LinearMap
) -> PyTree:
    return plain_jvp(partial(_push, **params), primals, tangents)


def _transpose(
    cotangents: Sequence[Tangent], *operands: Array, linear: _LinearMap
) -> list[Array | None]:
    if not _moving(cotangents):
        return [None] * len(operands)
    known, tangents = operands[: linear.known], operands[linear.known :]
    pulled = zip(tangents, linear.pull(*known, *map(ad.instantiate_zeros, cotangents)), strict=True)
    return [None] * len(known) + [d if ad.is_undefined_primal(x) else None for x, d in pulled]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, linear: _LinearMap
) -> tuple[list[Array], list[int]]:
    """Map both directions. An operand that the members share gets the sum of their cotangents."""
    known_axes, tangent_axes = tuple(axes[: linear.known]), list(axes[linear.known :])
    push = jax.vmap(linear.push, tuple(axes))

    def pull(*operands: Array) -> list[Array]:
        in_axes = known_axes + (0,) * len(linear.result_types)
        pulled = jax.vmap(linear.pull, in_axes, [axis or 0 for axis in tangent_axes])(*operands)
        return [d.sum(0) if at is None else d for d, at in zip(pulled, tangent_axes, strict=True)]

    types = tuple(jax.make_jaxpr(push)(*operands).out_avals)
    mapped = replace(linear, push=push, pull=pull, result_types=types)
    return _tangent.bind(*operands, linear=mapped), [0] * len(types)


_tangent = Primitive("tangent")
_tangent.multiple_results = True
_tangent.def_impl(_push)
_tangent.def_abstract_eval(lambda *_, linear: linear.result_types)
mlir.register_lowering(_tangent, mlir.lower_fun(_push))
ad.primitive_jvps[_tangent] = _differentiate
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_tangent] = _batch
