"""A step's products in plain JAX. With several heads, the recurrent matrix is block-diagonal."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from cells.backends.job import Job
from cells.precision import matmul, product

PROJECTION = ()  # A product goes by the gates that it feeds, and the projection feeds none.
Product = tuple[int, ...]


def multipliers(
    job: Job, dtype: DTypeLike, *, transposed: bool = False, weights_first: bool = False
) -> dict[Product, Callable[[Array], Array]]:
    """For each of a step's products, the function `rows @ matrix`, or `rows @ matrix.T`.

    The matrices are cast and laid out here, outside any loop. `weights_first` computes
    `(matrix.T @ rows.T).T`.
    """
    wide, width = job.state[0].dtype, job.width

    def multiplier(matrix: Array, gates: int, heads: int) -> Callable[[Array], Array]:
        matrix = matrix.astype(dtype)
        if heads > 1:
            blocks, parts = _by_head(matrix, gates, heads), (gates, 1) if transposed else (1, gates)
            blocks = blocks.mT if transposed else blocks
            return lambda rows: _from_heads(
                product("kbi,kio->kbo", _by_head(rows, parts[0], heads), blocks, dtype), parts[1]
            ).astype(wide)
        matrix = matrix.T if transposed != weights_first else matrix
        if weights_first:
            return lambda rows: product("nk,bk->nb", matrix, rows, dtype).T.astype(wide)
        return lambda rows: matmul(rows, matrix, dtype).astype(wide)

    found = {}
    for gates in job.cell.products:
        start = job.cell.recurrent.index(gates[0]) * width
        columns = job.weights.recurrent[:, start : start + len(gates) * width]
        found[gates] = multiplier(columns, len(gates), job.sizes.heads)
    if job.weights.projection is not None:
        found[PROJECTION] = multiplier(job.weights.projection, 1, 1)
    return found


def outer(rows: Array, d: Array, dtype: DTypeLike, gates: int = 1, heads: int = 1) -> Array:
    """A matrix's gradient, from all the rows that it multiplied, and their results' gradients."""
    # einsum sorts summed axes by name, so "ab" keeps their order.
    if heads == 1:
        return product("abi,abj->ij", rows, d, dtype)
    blocks = product("kabi,kabj->kij", _by_head(rows, 1, heads), _by_head(d, gates, heads), dtype)
    return _from_heads(blocks, gates)


def _by_head(x: Array, gates: int, heads: int) -> Array:
    """From `[..., gates * H]` to `[heads, ..., gates * H / heads]`."""
    *leading, columns = x.shape
    parts = x.reshape(*leading, gates, heads, columns // (gates * heads))
    return jnp.moveaxis(parts, -2, 0).reshape(heads, *leading, columns // heads)


def _from_heads(x: Array, gates: int) -> Array:
    heads, *leading, columns = x.shape
    parts = x.reshape(heads, *leading, gates, columns // gates)
    return jnp.moveaxis(parts, 0, -2).reshape(*leading, heads * columns)
