"""The forward and backward kernels, for any step that is pointwise after one product.

A block runs every step of 8 sequences, with a warpgroup for each 64 units, and blocks never wait
for each other. Arrays have time first, in running order, and hold whole blocks and warpgroups.
Those with several gates are `[T, B, gates, H]`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from cells.activations import activate_by_tanh
from cells.backends.ampere.layout import Constants, Flags
from cells.backends.ampere.product import Product, Shared
from cells.backends.ampere.sizes import SEQUENCES, UNITS
from cells.backends.ampere.tiles import BLOCK_AXIS, GROUP_AXIS, Place, as_tile, spread
from cells.backends.gpu.launching import launch
from cells.backends.gpu.operations import REWRITTEN, rewritten
from cells.backends.job import Result, Saved
from cells.backends.replay import step_backward
from cells.backends.timeline import Index
from cells.cell import Memory
from cells.masking import select, zero_unless
from cells.step import Conditions, Stages, Step, Vectors
from cells.weights import State

Carry = TypeVar("Carry")
# Replacing the operation, not the activation, keeps the sigmoid's short derivative.
ROUNDED = REWRITTEN | {"logistic": lambda x, **_: activate_by_tanh("sigmoid", x)}


def forward(
    step: Step,
    given: Constants,
    xw: Array,
    bias: dict[int, Array],
    state: State,
    dtype: DTypeLike,
    save: bool,
) -> tuple[Result, Saved | None]:
    """`xw` has the gates that get the input, with their bias, and `bias` is that of the others."""
    cell, steps, (batch, width) = step.cell, len(xw), state[0].shape

    def body(block: _Block, inputs: PyTree, outputs: PyTree) -> None:
        (xw, bias, first), ((hs, last), saved), here = inputs, outputs, block.place
        bias = here.read_units(bias)

        def fetch(t: Index) -> PyTree:
            return here.read_gates(xw, t), block.fetch_flags(t)

        def write(t: Index, h: Array, totals: list[Array], memory: Memory) -> None:
            here.write(hs, h, t)
            if saved is not None:
                here.write_gates(saved.totals, totals, t)
                here.write(saved.memories, memory, t)

        def advance(t: Index, parity: int, fetched: PyTree, carry: PyTree) -> PyTree:
            (old, unwritten), (live, conditions) = carry, block.conditions(fetched[1])
            sums = bias | dict(zip(cell.inputs, fetched[0], strict=True))

            def take() -> tuple[State, list[Array]]:
                # A step late, the stores fill the gaps in the product. The first is overwritten.
                write_previous = partial(write, jnp.maximum(t - 1, 0), *unwritten)
                multiply = partial(block.multiply, parity, meanwhile=write_previous)
                stages = _Forward(block.units, multiply, [sums[j] for j in sorted(sums)])
                return step.take(stages, block.vectors, conditions, old)[0], stages.sums

            new, totals = block.evaluate(take)
            return select(live, new, old), (zero_unless(live, new[0]), totals, old[1])

        h, memory = here.read(first)
        carry = (h, memory), (h, [h] * len(cell.gates), memory)
        state, unwritten = _prefetching_loop(steps, fetch, advance, carry)
        write(steps - 1, *unwritten)
        here.write(last, state)

    def over_time(*gates: int, dtype: DTypeLike = jnp.float32) -> PyTree:
        return jax.ShapeDtypeStruct((steps, batch, *gates, width), dtype)

    memories = jax.tree.map(lambda _: over_time(), state[1])
    saved = Saved(over_time(len(cell.gates)), memories) if save else None
    return _run(
        body, step, given, batch, (xw, bias, state), ((over_time(dtype=dtype), state), saved)
    )


def backward(
    step: Step, given: Constants, saved: Saved, cotangents: Result
) -> tuple[Array, State, Vectors]:
    """The gradients of the gates' totals, of the first state, and of each sequence's vectors."""
    d_hs, (d_h, _) = cotangents
    steps = len(d_hs)

    def body(block: _Block, inputs: PyTree, outputs: PyTree) -> None:
        (saved, (d_hs, d_last)), (d_totals, *summed), here = inputs, outputs, block.place

        def fetch(n: Index) -> PyTree:
            t = steps - 1 - n
            tiles = *here.read((d_hs, saved.memories), t), here.read_gates(saved.totals, t)
            return *tiles, block.fetch_flags(t)

        def retreat(n: Index, parity: int, fetched: PyTree, carry: PyTree) -> PyTree:
            (d_output, memory, totals, flags), ((d_h, d_memory), d_vectors) = fetched, carry
            live, conditions = block.conditions(flags)
            d_new = d_h + zero_unless(live, d_output.astype(d_h.dtype)), d_memory

            def transposed(_: object, d_gates: list[Array]) -> Array:
                return block.multiply(parity, d_gates)[0]

            def go_back() -> PyTree:
                old = jnp.zeros_like(d_h), memory  # Only linear equations read the old `h`.
                at = block.vectors, conditions, old, totals, d_new
                d = step_backward(step, _Pointwise(block.units), transposed, *at)
                return d.state, (d.totals, d.vectors)

            d_old, d_others = block.evaluate(go_back)
            d_gates, more = zero_unless(live, d_others)
            here.write_gates(d_totals, d_gates, steps - 1 - n)
            return select(live, d_old, d_new), jax.tree.map(jnp.add, d_vectors, more)

        carry = here.read(d_last), jax.tree.map(jnp.zeros_like, block.vectors)
        here.write(tuple(summed), _prefetching_loop(steps, fetch, retreat, carry))

    d_totals = jax.ShapeDtypeStruct(saved.totals.shape, d_hs.dtype)
    outputs = d_totals, cotangents[1], jax.tree.map(lambda _: d_h, given.vectors)
    return _run(body, step, given, len(d_h), (saved, cotangents), outputs)


class _Block:
    """What a block keeps in registers from its first step to its last."""

    def __init__(self, step: Step, given: Constants, shared: Shared) -> None:
        self.place = Place()
        self.vectors, self.units = self.place.read_units((given.vectors, given.units))
        self._h_scale, self._flags = self.place.read(given.h_scale), given.flags
        self.multiply = Product(given.matrix, shared)
        rules = ROUNDED if step.cell.tolerates_rounded_gates else REWRITTEN
        self.evaluate = partial(rewritten, rules=rules)

    def fetch_flags(self, t: Index) -> Flags:
        return self.place.read_sequences(self._flags, t)

    def conditions(self, fetched: Flags) -> tuple[Array | None, Conditions]:
        """Which sequences are live, and the rest of what a step needs to know of them."""
        *flags, seed = jax.tree.map(partial(spread, axis=1), fetched)
        live, carries_state = jax.tree.map(lambda flag: flag != 0, flags)
        return live, Conditions(carries_state, self._h_scale, seed)


@dataclass(eq=False)
class _Pointwise(Stages):
    numbers: Array

    def units(self, like: Array) -> Array:
        return self.numbers


@dataclass(eq=False)
class _Forward(_Pointwise):
    multiply: Callable[[list[Array]], list[Array]]
    sums: list[Array]

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        if rows is not None:
            for j, from_state in zip(gates, self.multiply([rows]), strict=True):
                self.sums[j] += from_state
        return [self.sums[j] for j in gates]


def _prefetching_loop(
    steps: int,
    fetch: Callable[[Index], PyTree],
    advance: Callable[[Index, int, PyTree, Carry], Carry],
    carry: Carry,
) -> Carry:
    """`carry = advance(n, n % 2, fetch(n), carry)` for each n, with each fetch two steps early."""

    def pair(n: Array, loop: PyTree) -> PyTree:
        fetched, carry = loop
        for parity in 0, 1:
            carry = advance(2 * n + parity, parity, fetched[parity], carry)
            fetched[parity] = fetch(jnp.minimum(2 * n + parity + 2, steps - 1))
        return fetched, jax.tree.map(as_tile, carry)

    first = [fetch(0), fetch(min(1, steps - 1))], jax.tree.map(as_tile, carry)
    fetched, carry = lax.fori_loop(0, steps // 2, pair, first)
    return advance(steps - 1, 0, fetched[0], carry) if steps % 2 else carry


def _run(
    body: Callable[..., None],
    step: Step,
    given: Constants,
    batch: int,
    inputs: PyTree,
    outputs: PyTree,
) -> PyTree:
    """Call `body(block, inputs, outputs)` on references, in each block. Both may be any trees."""
    arrays, tree = jax.tree.flatten((given, inputs))
    results, result_tree = jax.tree.flatten(outputs)

    def ampere(*refs: PyTree) -> None:
        given, inputs = jax.tree.unflatten(tree, refs[: len(arrays)])
        outputs = jax.tree.unflatten(result_tree, refs[len(arrays) :][: len(results)])
        block = _Block(step, given, Shared(*refs[len(arrays) + len(results) :]))
        body(block, inputs, outputs)

    kernel = launch(
        ampere,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        list(Shared.for_matrix(given.matrix)),
        approximate=step.cell.tolerates_rounded_gates,
        auto_barriers=False,  # Two for every store. `Product` has the only ones that are needed.
        grid=(batch // SEQUENCES,),
        grid_names=(BLOCK_AXIS,),
        num_threads=given.units.size // UNITS,
        thread_name=GROUP_AXIS,
    )
    return jax.tree.unflatten(result_tree, kernel(*arrays))
