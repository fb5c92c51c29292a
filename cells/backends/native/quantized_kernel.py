"""A kernel for rows of floats times a matrix of 8-bit integers, which it reads in place."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from cells.backends.native.custom_call import NoVariant, launch
from cells.backends.native.host import LANES
from cells.backends.native.language import FLOAT, as_value, at_most, pieces, when
from cells.backends.native.narrow_products import BYTES_WIDE, multiply_bytes
from cells.backends.native.products import as_flag, as_panels, general, pack
from cells.backends.native.room import floats, padded
from cells.backends.native.team import Team
from cells.backends.native.tuning import threads_for
from cells.backends.native.views import Buffer, View
from cells.quantized import Quantized


class QuantizedProduct(NamedTuple):
    """W is the number of columns, padded to whole vectors."""

    x: Buffer  # [N, rows]
    values: Buffer  # [rows / 4, columns, 4]
    scale: Buffer  # [W]
    last_panel: Buffer  # [1, LANES, rows / 4]: a read in place would run past the matrix's end.
    product: Buffer  # [N, W]

    def kernel(self, variant: NoVariant, team: Team) -> None:
        words = View.dense(self.values.address, self.values.shape[:2], FLOAT)
        whole = as_value(words.shape[1]) // LANES * LANES
        for share in team.shares(words.shape[1], LANES):
            for block in pieces(share.start, at_most(share.stop, whole), BYTES_WIDE):
                self._multiply(block, words[:, block])
            with when(share.stop > whole):
                pack(packed := as_panels(self.last_panel)[0], words[:, whole:])
                self._multiply(slice(whole, share.stop), packed)

    def _multiply(self, columns: slice, matrix: View) -> None:
        operands = self.product[:, columns], self.x, matrix, self.scale[columns]
        multiply_bytes(*map(general, operands), as_flag(False))


def run(x: Float[Array, "N rows"], matrix: Quantized) -> Float[Array, "N columns"]:
    groups, columns, _ = matrix.values.shape
    scale = jnp.pad(matrix.scale, (0, padded(columns) - columns))
    room = floats(1, LANES, groups), floats(len(x), padded(columns))
    threads = threads_for(len(x) * matrix.size, columns)
    done = launch(
        QuantizedProduct(x, matrix.values, scale, *room), NoVariant(), threads, "sequential"
    )
    return done.product[:, :columns]
