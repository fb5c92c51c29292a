"""Adding updates, dense or row-sparse, to parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells.precision import numpy_promotion
from nnlib.pointwise import Scatter, dense
from nnlib.pointwise.rows import put_rows, take_rows


@numpy_promotion()
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`params + updates` in the parameters' dtypes. A `Scatter` touches only its own rows."""

    def apply(parameter: Any, update: Any) -> Array | None:
        if parameter is None:
            return None
        parameter = jnp.asarray(parameter)
        if not isinstance(update, Scatter):
            return (parameter + dense(update)).astype(parameter.dtype)
        if update.shape != parameter.shape:
            raise ValueError(
                f"apply_updates needs a Scatter of its parameter's shape {parameter.shape}, "
                f"but got {update.shape}."
            )
        update = update.merged()
        rows = take_rows(parameter, update.indices) + update.rows
        return put_rows(parameter, update.indices, rows)

    return jax.tree.map(apply, params, updates, is_leaf=lambda x: x is None)
