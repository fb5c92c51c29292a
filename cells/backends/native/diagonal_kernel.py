"""Kernels for `h = a * h + b`, which pass once through memory.

A number is a list of its parts: one if it is real, and two if it is complex. W is H padded to
whole vectors.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cells.backends.native.custom_call import InPlace, launch
from cells.backends.native.host import LANES
from cells.backends.native.language import (
    Value,
    Variable,
    at_least,
    at_most,
    optimised,
    span,
    when,
    where,
    while_,
)
from cells.backends.native.room import floats
from cells.backends.native.team import Team
from cells.backends.native.tuning import usable_cores
from cells.backends.native.views import Buffer, View, splat, store_first_lanes
from cells.linear.scans import Diagonal, Gradients, Result

NUMBERS_A_THREAD = 1 << 16  # What a thread must have to do, to be worth waking.

Number = list[Value]


class Direction(NamedTuple):
    reverse: bool

    @property
    def identity(self) -> tuple[object, ...]:
        return tuple(self)

    def time(self, n: Value, steps: Value) -> Value:
        """Where the step that runs `n`th lies."""
        return steps - 1 - n if self.reverse else n


class DiagonalForward(NamedTuple):
    a: list[Buffer]  # [B, T or 1, H]
    b: list[Buffer]  # [B, T, H]
    live: Buffer  # [B, T]
    carries_state: Buffer  # [B, T]
    state: list[Buffer]  # [B, W], updated in place.
    h: list[Buffer]  # [B, T, H]

    @optimised()
    def kernel(self, direction: Direction, team: Team) -> None:
        steps = self.live.shape[1]
        for row, units in _shares(team, self.state[0]):
            for n in span(0, steps):
                t = direction.time(n, steps)
                live, carries = (splat(x.is_true(row, t)) for x in (self.live, self.carries_state))
                a, b = _rows(self.a, row, t), _rows(self.b, row, t)
                h, state = _rows(self.h, row, t), [part[row] for part in self.state]
                for unit in span(units.start, units.stop, LANES):
                    old = _load(state, unit)
                    kept = _select(carries, _times(_load(a, unit), old))
                    new = _plus(kept, _load(b, unit))
                    _store(state, unit, _select(live, new, old))
                    _store(h, unit, _select(live, new))


class DiagonalBackward(NamedTuple):
    a: list[Buffer]  # [B, T or 1, H]
    h: list[Buffer]  # [B, T, H]
    first: list[Buffer]  # [B, H]
    live: Buffer
    carries_state: Buffer
    d_h: list[Buffer]  # [B, T, H]
    d_state: list[Buffer]  # [B, W], updated in place.
    d_a: list[Buffer]  # Like `a`.
    d_b: list[Buffer]

    @optimised()
    def kernel(self, direction: Direction, team: Team) -> None:
        steps = self.live.shape[1]
        for row, units in _shares(team, self.d_state[0]):
            for done in span(0, steps):
                t = direction.time(steps - 1 - done, steps)
                live, carries = (splat(x.is_true(row, t)) for x in (self.live, self.carries_state))
                arrays = self.a, self.d_h, self.d_a, self.d_b
                a, d_h, d_a, d_b = (_rows(parts, row, t) for parts in arrays)
                old = self._state_before(direction, row, steps - 1 - done)
                d_state = [part[row] for part in self.d_state]
                adds_to_d_a = (self.a[0].shape[1] == 1) & (done > 0)
                for unit in span(units.start, units.stop, LANES):
                    later = _load(d_state, unit)
                    d_new = _plus(later, _load(d_h, unit))
                    d_old = _select(carries, _times(d_new, _load(a, unit)))
                    d_factor = _select(live & carries, _times(d_new, _load(old, unit)))
                    _store(d_state, unit, _select(live, d_old, later))
                    _store(d_b, unit, _select(live, d_new))
                    with when(adds_to_d_a):
                        _store(d_a, unit, _plus(d_factor, _load(d_a, unit)))
                    with when(~adds_to_d_a):
                        _store(d_a, unit, d_factor)

    def _state_before(self, direction: Direction, row: Value, n: Value) -> list[View]:
        """The output of the last live step before the `n`th, if that is live itself."""
        steps, earlier = self.live.shape[1], Variable(n - 1)

        def time() -> Value:
            return direction.time(at_least(earlier.value, 0), steps)

        is_live = self.live.is_true(row, direction.time(n, steps))
        with while_(lambda: is_live & (earlier.value >= 0) & ~self.live.is_true(row, time())):
            earlier.value -= 1
        pairs = zip(_rows(self.h, row, time()), (part[row] for part in self.first), strict=True)
        found = earlier.value >= 0
        return [replace(h, address=where(found, h.address, first.address)) for h, first in pairs]


def forward(job: Diagonal, b: Array) -> Result:
    arrays = DiagonalForward(
        _split(job.a), _split(b), *_flags(job, b), _in_place(job.state), _room(b)
    )
    done = launch(arrays, Direction(job.reverse), _threads(b))
    return _join(done.h), _join(done.state)[:, : b.shape[2]]


def backward(job: Diagonal, h: Array, cotangents: Result) -> Gradients:
    given = *map(_split, (job.a, h, job.state)), *_flags(job, h), _split(cotangents[0])
    arrays = DiagonalBackward._make([*given, _in_place(cotangents[1]), _room(job.a), _room(h)])
    done = launch(arrays, Direction(job.reverse), _threads(h))
    return _join(done.d_a), _join(done.d_b), _join(done.d_state)[:, : h.shape[2]]


def _shares(team: Team, state: View) -> Iterator[tuple[Value, slice]]:
    """This thread's rows, and its units in each. Threads share a row only where they must."""
    batch, padded = state.shape
    for share in team.shares(batch * padded, LANES):
        for row in span(share.start // padded, (share.stop + padded - 1) // padded):
            start, stop = share.start - row * padded, share.stop - row * padded
            yield row, slice(at_least(start, 0), at_most(stop, padded))


def _rows(parts: list[View], row: Value, t: Value) -> list[View]:
    return [part[row, at_most(t, part.shape[1] - 1)] for part in parts]


def _load(rows: list[View], unit: Value) -> Number:
    return [row.vector(unit, only=row.shape[0] - unit) for row in rows]


def _store(rows: list[View], unit: Value, number: Number) -> None:
    stores = [(row[unit:], part) for row, part in zip(rows, number, strict=True)]
    store_first_lanes(rows[0].shape[0] - unit, stores)


def _plus(x: Number, y: Number) -> Number:
    return [a + b for a, b in zip(x, y, strict=True)]


def _times(x: Number, y: Number) -> Number:
    if len(x) == 1:
        return [x[0] * y[0]]
    return [x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]]


def _select(flag: Value, chosen: Number, otherwise: Number | None = None) -> Number:
    return [where(flag, part, otherwise[n] if otherwise else 0) for n, part in enumerate(chosen)]


def _split(x: Array) -> list[Array]:
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def _join(parts: list[Array]) -> Array:
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def _room(like: Array) -> list[jax.ShapeDtypeStruct]:
    return [floats(*like.shape)] * (1 + jnp.iscomplexobj(like))


def _in_place(state: Array) -> list[InPlace]:
    whole_vectors = jnp.pad(state, [(0, 0), (0, -state.shape[1] % LANES)])
    return list(map(InPlace, _split(whole_vectors)))


def _flags(job: Diagonal, like: Array) -> tuple[Array, Array]:
    everywhere = jnp.ones(like.shape[:2], bool)
    live, carries = (everywhere if x is None else x[..., 0] for x in (job.live, job.carries_state))
    return live, carries


def _threads(like: Array) -> int:
    return max(1, min(usable_cores(), like.size // NUMBERS_A_THREAD))
