"""Row-sparse gradients, by rewriting the backward pass.

The gradient of a lookup is `zeros.at[ids].add(rows)`. Where a table's whole gradient is a sum of
such terms, the ids and rows are computed and the zeros never are. The forward pass is JAX's own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from nnlib.layers.embedding import Embedding
from nnlib.pointwise.expressions import Apply, Constant, Expr, evaluate, trace
from nnlib.pointwise.rounding import after
from nnlib.pointwise.sparse import Scatter, merge_rows

DROPS_BAD_IDS = (lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, but the gradient of an `Embedding(sparse=True)` table is a `Scatter`.

    It is dense, and still right, if the table is also used whole or is looked up inside `scan`.
    A `Scatter` cannot leave a `jit`: put the optimizer's step in the same one, or use `nn.dense`.

    >>> embedding = nn.Embedding.init(jax.random.key(0), 1000, 2, sparse=True)
    >>> _, gradient = nn.value_and_grad(lambda e: e([7, 3, 7]).sum())(embedding)
    >>> print(gradient.table.indices[:2], gradient.table.rows[:2, 0])
    [3 7] [1. 2.]
    """
    with_dense_gradients = jax.value_and_grad(fun, argnums, has_aux)
    several = isinstance(argnums, Sequence)
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    @functools.wraps(fun)
    def with_sparse_gradients(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = tuple(args[i] for i in positions if -len(args) <= i < len(args))
        sparse = _sparse_leaves(chosen)
        if len(chosen) < len(positions) or not any(sparse):
            return with_dense_gradients(*args, **kwargs)

        def of_chosen(*replacements: Any) -> Any:
            arguments = list(args)
            for position, replacement in zip(positions, replacements, strict=True):
                arguments[position] = replacement
            return fun(*arguments, **kwargs)

        value, backward, *aux = jax.vjp(of_chosen, *chosen, has_aux=has_aux)  # type: ignore[call-overload]
        _check_differentiable(chosen, value)
        leaves = _run_backward(backward, jnp.ones_like(value), sparse, _depending_on((value, aux)))
        gradients = jax.tree.unflatten(jax.tree.structure(chosen), leaves)
        return (value, *aux) if has_aux else value, gradients if several else gradients[0]

    return with_sparse_gradients


def _sparse_leaves(tree: Any) -> list[bool]:
    """For each leaf, whether it is the table of a sparse embedding."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Embedding))
    return [isinstance(p, Embedding) and p.sparse for p in parts for _ in jax.tree.leaves(p)]


def _check_differentiable(arguments: Any, value: Any) -> None:
    is_scalar = isinstance(value, jax.Array | float) and jnp.shape(value) == ()
    if not is_scalar or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        found = jax.tree.map(jax.typeof, value)
        raise TypeError(f"value_and_grad needs a real scalar result, but got {found}.")
    for path, leaf in jax.tree.leaves_with_path(arguments):
        if not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact):
            raise TypeError(
                "value_and_grad needs floating arguments, "
                f"but got {jax.typeof(leaf)} at {jax.tree_util.keystr(path)}."
            )


def _depending_on(results: Any) -> Array:
    """One number that depends on the loss and on every scalar metric."""
    arrays = [x for x in jax.tree.leaves(results) if isinstance(x, jax.Array) and x.shape == ()]
    numbers = [x for x in arrays if not jnp.issubdtype(x.dtype, jax.dtypes.extended)]
    return sum((jnp.real(x).astype(jnp.float32) for x in numbers), jnp.float32(0))


def _run_backward(
    backward: Callable[[Array], Any], seed: Array, sparse: list[bool], forward: Array
) -> list[Any]:
    """Each leaf's gradient: a `Scatter` if it is `sparse` and is made of lookups alone."""
    traced = trace(lambda inputs: backward(inputs["seed"]), {"seed": seed})
    gradients = traced.results
    terms = [_lookups(g) if wanted else None for g, wanted in zip(gradients, sparse, strict=True)]
    needed = [g if found is None else found for g, found in zip(gradients, terms, strict=True)]
    roots, structure = jax.tree.flatten((traced.effects, needed))
    _, values = jax.tree.unflatten(structure, evaluate(roots, {"seed": seed}))
    return [
        jnp.asarray(value) if found is None else _as_scatter(table, value, forward)
        for table, found, value in zip(traced.types, terms, values, strict=True)
    ]


def _lookups(gradient: Expr) -> list[tuple[Expr, Expr]] | None:
    """The ids and rows of each term of `gradient`, or None if one of them is no lookup's."""
    found, pending = [], [gradient]
    while pending:
        match term := pending.pop():
            case Apply("add_any", operands):
                pending.extend(operands)
            case Apply("scatter-add", (base, ids, rows)) if _adds_whole_rows(term, rows):
                found.append((ids, rows))
                pending.append(base)
            case Apply("broadcast_in_dim", (Constant(value),)) if _is_zero(value):
                pass
            case _:
                return None
    return found


def _adds_whole_rows(scatter: Any, rows: Expr) -> bool:
    if not isinstance(rows, Apply) or any(rows.type.sharding.spec):  # Merging would sort shards.
        return False
    shape = rows.type.shape
    by_row = lax.ScatterDimensionNumbers((len(shape) - 1,), (0,), (0,))
    return (
        scatter.params["dimension_numbers"] == by_row
        and scatter.params["mode"] in DROPS_BAD_IDS
        and shape[-1:] == scatter.type.shape[1:]
    )


def _is_zero(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and not np.any(np.asarray(value))


def _as_scatter(table: Any, lookups: list[tuple[Array, Array]], forward: Array) -> Scatter:
    nothing = (jnp.zeros(0, int), jnp.zeros((0, *table.shape[1:]), table.dtype))
    ids, rows = zip(*lookups or [nothing], strict=True)
    all_ids = jnp.concatenate([jnp.ravel(part) for part in ids])
    all_rows = jnp.concatenate([jnp.reshape(part, (-1, *table.shape[1:])) for part in rows])
    # Unless all lookups must precede the update, JAX 0.10 copies a donated table for them.
    return merge_rows(table.shape, after(all_ids, forward), all_rows)
