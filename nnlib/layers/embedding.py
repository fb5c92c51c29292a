"""A table of vectors, looked up by integer ids."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from nnlib.layers.layer import Initializer, Layer, check_init, setting

STANDARD_NORMAL: Initializer = jax.nn.initializers.normal(1.0)


class Embedding(Layer):
    """`table[ids]`, where `padding_id` gives zeros and no gradient."""

    table: Float[Array, "rows size"]
    sparse: bool = setting(default=False)
    padding_id: int | None = setting(default=None)

    @classmethod
    def init(
        cls,
        key: PRNGKeyArray,
        rows: int,
        size: int,
        *,
        sparse: bool = False,
        padding_id: int | None = None,
        init: Initializer = STANDARD_NORMAL,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        check_init("Embedding", dtype, rows=rows, size=size)
        return cls(table=init(key, (rows, size), dtype), sparse=sparse, padding_id=padding_id)

    def __call__(self, ids: ArrayLike) -> Float[Array, "*batch size"]:
        table = jnp.asarray(self.table)
        if not isinstance(ids, jax.Array):
            ids = np.asarray(ids)
            bad = ids[((ids < 0) | (ids >= len(table))) & (ids != self.padding_id)]
            if bad.size:
                raise IndexError(f"Embedding needs ids in 0..{len(table) - 1}, but got {bad[0]}.")
        ids = jnp.asarray(ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"Embedding needs integer ids, but got {ids.dtype}.")
        live = (
            ids
            if self.padding_id is None
            else jnp.where(ids == self.padding_id, -1, ids.astype(int))
        )
        rows = table.at[live].get(mode="fill", wrap_negative_indices=False)
        if self.padding_id is None:
            return rows
        return jnp.where((ids == self.padding_id)[..., None], 0, rows)
