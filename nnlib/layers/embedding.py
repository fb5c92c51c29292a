"""A table of vectors, looked up by integer ids."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray

from cells.checks import Unmet, is_integer, naming_errors, refuse_tuple
from nnlib.layers.layer import Initializer, Layer, check_init, draw, setting
from nnlib.ops.indexing import take
from nnlib.pointwise.rows import as_indices, keep_rows

STANDARD_NORMAL: Initializer = jax.nn.initializers.normal(1.0)


class Embedding(Layer):
    """`table[ids]`, in the table's dtype.

    `padding_id`, which need not be a row, gives zeros and no gradient. Any other id outside the
    table is an `IndexError`, or in a JAX array a row of NaN. With `sparse`, `nn.value_and_grad`
    returns the table's gradient as a `Scatter`.

    >>> embed = nn.Embedding(table=jnp.array([[1.0, 2.0], [3.0, 4.0]]), padding_id=-1)
    >>> print(embed([1, -1]))
    [[3. 4.]
     [0. 0.]]
    """

    table: Float[Array, "rows size"]
    sparse: bool = setting(default=False)
    padding_id: int | None = setting(default=None)

    @naming_errors
    def __post_init__(self) -> None:
        _check_padding_id(self.padding_id)

    @classmethod
    @naming_errors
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
        """A table of `rows` vectors of `size`, drawn from `init`. A padding row starts at zero."""
        check_init(dtype, rows=rows, size=size)
        _check_padding_id(padding_id)
        table = draw(init, key, (rows, size), dtype)
        if padding_id is not None and 0 <= padding_id < rows:
            table = table.at[padding_id].set(0)
        return cls(table=table, sparse=sparse, padding_id=padding_id)

    @naming_errors
    def __call__(
        self, ids: Integer[ArrayLike, "*batch"] | Sequence[Any]
    ) -> Float[Array, "*batch size"]:
        """The table's row for each id."""
        table = self.table if isinstance(self.table, jax.Array) else jnp.asarray(self.table)
        if table.ndim != 2:
            raise Unmet("a table of shape [rows, size]", table.shape)
        refuse_tuple("ids", ids)
        ids = as_indices("ids", ids, table.shape[0], exempt=self.padding_id)
        return _embed(table, ids, self.padding_id)


def _check_padding_id(padding_id: int | None) -> None:
    if padding_id is not None and not is_integer(padding_id):
        raise Unmet("padding_id to be an integer", repr(padding_id))


@partial(jax.jit, static_argnums=2)
def _embed(table: Array, ids: Array, padding_id: int | None) -> Array:
    if padding_id is None:
        return _look_up(table, ids)
    # Padding looks up no row at all, so a sparse optimizer does not count its row as touched.
    ids = ids.astype(int)
    live = ids != padding_id
    return keep_rows(live, _look_up(table, jnp.where(live, ids, -1)))


def _look_up(table: Array, ids: Array) -> Array:
    of_ids, of_table = jax.typeof(ids).sharding, jax.typeof(table).sharding
    if not any((*of_ids.spec, *of_table.spec)):
        return take(table, ids, 0)
    # On a mesh with explicit axes, JAX must be told that the vectors are laid out like their ids.
    columns = None if of_table.spec[1] in of_ids.spec else of_table.spec[1]
    layout = (of_ids if any(of_ids.spec) else of_table).update(spec=jax.P(*of_ids.spec, columns))
    return jax.sharding.auto_axes(partial(take, axis=0), out_sharding=layout)(table, ids)
