"""One step's backward pass, for any settings: replay the step from what was saved, and go back.

No forward product is made again. The products' transposes come from the back end.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells.backends.products import PROJECTION, Product
from cells.cell import Cell, Memory
from cells.step import Conditions, Stages, Step, Vectors
from cells.weights import State

Transposed = Callable[[Product, list[Array]], Array]  # The sum of each gradient `@ matrix.T`.


class StepGradients(NamedTuple):
    state: State  # Of the state before the step.
    totals: list[Array]
    projected: Array  # Of the projection's result.
    vectors: Vectors  # With a row for each sequence.
    rows: dict[Product, Array]  # What each product multiplied.


def step_backward(
    step: Step,
    stages: Stages,
    transposed: Transposed,
    vectors: Vectors,
    conditions: Conditions,
    state: State,
    totals: Sequence[Array],
    d_new: State,
) -> StepGradients:
    """Go back through a live step from `state`. Of `stages`, no product is used."""

    def replay(state: State, totals: list[Array], projected: Array, vectors: Vectors) -> PyTree:
        replayed = _Replay(stages, transposed, totals, projected)
        return step.take(replayed, vectors, conditions, state)[0], replayed.rows

    batch = len(d_new[0])
    vectors = jax.tree.map(lambda v: jnp.broadcast_to(v, (batch, v.shape[1])), vectors)
    # Only linear equations follow the projection, so its value does not matter.
    arguments = state, list(totals), jnp.zeros_like(state[0]), vectors
    _, pull, rows = jax.vjp(replay, *arguments, has_aux=True)
    d_state, d_totals, d_projected, d_vectors = pull(d_new)
    return StepGradients(d_state, d_totals, d_projected, d_vectors, rows)


class _Replay(Stages):
    def __init__(
        self, stages: Stages, transposed: Transposed, totals: list[Array], projected: Array
    ) -> None:
        self._stages, self._transposed = stages, transposed
        self._totals, self._projected = totals, projected
        self.rows: dict[Product, Array] = {}
        vars(self).update(units=stages.units, activate=stages.activate)

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        totals = [self._totals[j] for j in gates]
        return totals if rows is None else self._product(gates, rows, totals)

    def project(self, rows: Array) -> Array:
        return self._product(PROJECTION, rows, [self._projected])[0]

    def _product(self, product: Product, rows: Array, results: list[Array]) -> list[Array]:
        self.rows[product] = rows
        return _known_product(partial(self._transposed, product), rows, results)

    def normalise(self, x: Array) -> Array:
        return _normalise(self._stages, x)

    def equations(self, cell: Cell) -> Callable[..., tuple[Memory, Array]]:
        if cell.backward is None:
            return cell.update
        return lambda *arguments, **parameters: _by_hand(cell, arguments, parameters)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _known_product(transposed: Callable, rows: Array, results: list[Array]) -> list[Array]:
    return results


_known_product.defvjp(
    lambda transposed, rows, results: (results, None), lambda transposed, _, d: (transposed(d), d)
)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise(stages: Stages, x: Array) -> Array:
    return stages.normalise(x)


def _normalise_forward(stages: Stages, x: Array) -> tuple[Array, tuple[Array, Array]]:
    y, scale = stages.standardised(x)
    return y, (y, scale)


def _normalise_backward(stages: Stages, saved: tuple[Array, Array], d: Array) -> tuple[Array]:
    """Neither mean waits for the other, as they would in the derived rule."""
    y, scale = saved
    return (scale * (d - stages.mean(d) - y * stages.mean(d * y)),)


_normalise.defvjp(_normalise_forward, _normalise_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_hand(cell: Cell, arguments: PyTree, parameters: dict[str, Array]) -> tuple[Memory, Array]:
    return cell.update(*arguments, **parameters)


def _by_hand_forward(cell: Cell, arguments: PyTree, parameters: dict[str, Array]) -> PyTree:
    return cell.update(*arguments, **parameters), (arguments, parameters)


def _by_hand_backward(cell: Cell, saved: PyTree, d_results: tuple[Memory, Array]) -> PyTree:
    (arguments, parameters), count = saved, len(saved[0])
    d = cell.backward(*arguments, **parameters)(d_results)  # type: ignore[misc]
    given = [*arguments, *(parameters[name] for name in dict(cell.parameters))]
    if len(d) != len(given):
        needed = f"{len(given)} gradients: the memory's, each gate's and each parameter's"
        raise ValueError(f"{cell}'s backward needs to give {needed}, but gave {len(d)}.")
    d = jax.tree.map(lambda x, d: jnp.full_like(x, 0 if d is None else d), given, list(d))
    return tuple(d[:count]), dict(zip(dict(cell.parameters), d[count:], strict=True))


_by_hand.defvjp(_by_hand_forward, _by_hand_backward)
