"""A kernel for an output layer's cross-entropy and its gradients, a chunk of live rows at a time.

N counts the rows, H their features and V the words. The words are cut into parts, one a thread.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from cells.backends.native.custom_call import NoVariant, launch
from cells.backends.native.elementary import exp, log
from cells.backends.native.host import LANES
from cells.backends.native.language import (
    Value,
    Variable,
    as_value,
    at_least,
    at_most,
    constant,
    optimised,
    pieces,
    span,
    when,
    where,
)
from cells.backends.native.products import (
    as_panels,
    multiply,
    multiply_exactly,
    pack,
    pack_transpose,
    sum_rows,
)
from cells.backends.native.room import floats, integers, padded, spread_rows
from cells.backends.native.schedule import Schedule, fill
from cells.backends.native.team import Team
from cells.backends.native.tuning import threads_for
from cells.backends.native.views import (
    VECTOR,
    Buffer,
    View,
    first_lanes,
    lane_numbers,
    largest_lane,
    splat,
    splat_integer,
    store_first_lanes,
    sum_lanes,
    to_float,
)
from cells.backends.native.workspace import clear_dead, gather

# Each chunk reads the weight, and reads and writes its gradient. Its logits should stay in a cache.
CHUNK_ROWS = 256
BLOCK_WORDS = 128  # So many columns of the weight are packed at once.


class CrossEntropy(NamedTuple):
    """The gradients are empty if they are not wanted, and are then skipped."""

    schedule: Schedule
    weight: Buffer  # [H, V]
    bias: Buffer  # [V]
    h: Buffer  # [N, H]
    labels: Buffer  # [N]
    smoothing: Buffer  # [1]
    losses: Buffer  # [N, 1]
    d_weight: Buffer
    d_bias: Buffer
    d_h: Buffer
    rows: Buffer  # [chunk, H or more]: a chunk's rows of `h`.
    logits: Buffer  # [chunk, V or more]. Their gradients replace them.
    block: Buffer  # [parts, BLOCK_WORDS, H]: room for a block of the weight,
    transposed_block: Buffer  # and [parts, H or more, BLOCK_WORDS] for its transpose.
    d_rows: Buffer  # [parts, chunk, H or more]: each part's term of the rows' gradient.

    def kernel(self, variant: NoVariant, team: Team) -> None:
        for _ in team.each(1):
            fill(self.schedule, constant(1))
        for array in self.losses, self.d_h:
            clear_dead(team, array, self.schedule.live)
        total, most = self.schedule.of_group(constant(0))[1], self.rows.shape[0]
        chunks = at_least((total + most - 1) // most, 1)  # With no live row, one makes the zeros.
        for n in span(0, chunks):
            chunk = self.schedule.part(slice(n * total // chunks, (n + 1) * total // chunks))
            count, (size, words) = chunk.entries.shape[0], self.weight.shape
            rows, logits = self.rows[:count, :size], self.logits[:count, :words]
            gather(team, rows, self.h, chunk)
            for part in team.each(self.block.shape[0]):
                for block in self._blocks(part):
                    pack(packed := as_panels(self.block)[part], self.weight[:, block])
                    multiply(logits[:, block], rows, packed, add=False)
            with optimised():
                for row in team.each(count):
                    self._softmax(logits[row], chunk.place(row))
            with when(self.d_h.shape[0] > 0):
                self._gradients(team, chunk, rows, logits, add=n > 0)

    def _blocks(self, part: Value) -> Iterator[slice]:
        words, parts = self.weight.shape[1], self.block.shape[0]
        panels = (words + (LANES - 1)) // LANES
        start, stop = (n * panels // parts * LANES for n in (part, part + 1))
        return pieces(start, at_most(stop, words), BLOCK_WORDS)

    def _softmax(self, logits: View, place: Value) -> None:
        """Add the bias, store the row's loss, and leave the logits' gradient in their place."""
        words, smoothing = as_value(logits.shape[0]), splat(self.smoothing.item(0))
        label = splat_integer(self.labels.item(place))
        top = Variable(constant(-math.inf, VECTOR))
        for word in span(0, words, LANES):
            x = logits.vector(word) + self.bias.vector(word, only=words - word)
            logits[word] = x = where(first_lanes(words - word), x, -math.inf)
            top.value = at_least(x, top.value)
        top.value = largest_lane(top.value)

        total, picked, all_logits = (Variable(constant(0, VECTOR)) for _ in range(3))
        for word in span(0, words, LANES):
            x = logits.vector(word) - top.value
            picked.value += where(lane_numbers() + splat_integer(word) == label, x, 0)
            all_logits.value += where(first_lanes(words - word), x, 0)
            logits[word] = power = exp(x)
            total.value += power
        total.value, uniform = sum_lanes(total.value), smoothing / splat(to_float(words))
        # A word may be banned by a logit of -inf, which must not be multiplied by zero.
        spread = where(smoothing > 0, uniform * sum_lanes(all_logits.value), 0)
        own = (1 - smoothing) * sum_lanes(picked.value)
        store_first_lanes(constant(1), [(self.losses[place], log(total.value) - own - spread)])

        scale = 1 / total.value
        for word in span(0, where(self.d_h.shape[0] > 0, words, 0), LANES):
            hot = where(lane_numbers() + splat_integer(word) == label, 1 - smoothing, 0)
            logits[word] = logits.vector(word) * scale - hot - uniform

    def _gradients(self, team: Team, chunk: Schedule, rows: View, d: View, add: Value) -> None:
        count, size = rows.shape
        for part in team.each(self.block.shape[0]):
            d_rows, begun = self.d_rows[part, :count, :size], Variable(0)
            for block in self._blocks(part):
                multiply_exactly(self.d_weight[:, block], rows.T, d[:, block], add=add)
                sum_rows(self.d_bias[:, block], d[:, block], add=add)
                packed = as_panels(self.transposed_block)[part]
                pack_transpose(packed, self.weight[:, block])
                multiply(d_rows, d[:, block], packed, add=begun.value > 0)
                begun.value += 1
        with optimised():
            for row in team.each(count):
                for unit in span(0, size, LANES):
                    total = Variable(constant(0, VECTOR))
                    for part in span(0, self.d_rows.shape[0]):
                        total.value += self.d_rows.vector(part, row, unit)
                    target = self.d_h[chunk.place(row), unit:]
                    store_first_lanes(size - unit, [(target, total.value)])


def run(
    weight: Array,
    bias: Array,
    h: Array,
    labels: Array,
    live: Array,
    smoothing: float,
    *,
    gradients: bool,
) -> tuple[Array, ...]:
    """The sum of the live rows' losses, and perhaps its gradients for the first three arrays."""
    (size, words), count = weight.shape, labels.size
    chunk, parts = min(count, CHUNK_ROWS), threads_for(count * size * words, words)
    schedule = Schedule(
        live.ravel(), jnp.array([0, 1, 0], jnp.int32), integers(count, 2), integers(2)
    )
    arrays = CrossEntropy(
        schedule,
        weight,
        bias,
        h.reshape(count, size).astype(jnp.float32),
        labels.ravel().astype(jnp.int32),
        jnp.full(1, smoothing, jnp.float32),
        losses=floats(count, 1),
        d_weight=floats(gradients * size, words),
        d_bias=floats(gradients * 1, words),
        d_h=floats(gradients * count, size),
        rows=spread_rows(chunk, padded(size)),
        logits=spread_rows(chunk, padded(words)),
        block=floats(parts, BLOCK_WORDS, size),
        transposed_block=floats(gradients * parts, padded(size), BLOCK_WORDS),
        d_rows=spread_rows(gradients * parts, chunk, padded(size)),
    )
    # Mapped at once, the members would each get a copy of the weight.
    done = launch(arrays, NoVariant(), parts, vmap_method="sequential")
    found = (done.d_weight, done.d_bias[0], done.d_h.reshape(h.shape)) if gradients else ()
    return done.losses.sum(), *found
