"""The forward and backward kernels, for any cell.

One cluster of H/64 blocks runs all T steps for 16 sequences. A block keeps the recurrent weights of
its 64 units in shared memory. Names that end in `_g` are in global memory, and in `_s` in shared.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, PyTree

from cells.activations import activate, activate_by_tanh
from cells.backends.backward import step_pullback
from cells.backends.gpu.operations import rewrite, rewritten
from cells.backends.hopper import tiles
from cells.backends.hopper.layout import gate_order
from cells.backends.hopper.mailbox import MAILBOX, close_mailbox, open_mailbox, receive, send
from cells.backends.hopper.sizes import SEQUENCES, UNITS
from cells.backends.hopper.tiles import F32, Ref, matmul, read, read_flags, smem, tile
from cells.backends.timeline import Index
from cells.cell import Cell, Memory
from cells.masking import advance, zero_unless
from cells.weights import State


def forward(
    cell: Cell, xw: Array, ut: Array, h0: Array, memory0: Array, flags: Array
) -> list[Array]:
    """Every `h`, every step's old memory and gate totals, and the last memory."""
    (T, _, B), H, dtype = xw.shape, ut.shape[1], ut.dtype
    blocks, (G, R, M), stages = H // UNITS, _block_rows(cell), _stages(cell)

    def body(*refs: Ref) -> None:
        xw_g, ut_g, h0_g, m0_g, flags_g, hs_g, ms_g, totals_g, m_g, *shared = refs
        w_s, h_s, x_s, flags_s, m_s, totals_s, start, arrived, mailbox = shared
        k, sequences = tiles.position()
        units, rows, memory_rows = tile(k), pl.ds(k * G, G), pl.ds(k * M, M)

        def fetch(t: Index) -> None:
            at, slot = jnp.minimum(t, T - 1), t % stages
            plgpu.copy_gmem_to_smem(xw_g.at[at, rows, sequences], x_s.at[slot], arrived.at[slot])
            plgpu.copy_gmem_to_smem(
                flags_g.at[at, :, sequences], flags_s.at[slot], arrived.at[slot]
            )

        def take(t: Index) -> PyTree:
            slot = t % stages
            plgpu.barrier_wait(arrived.at[slot])
            return _read_tiles(x_s, slot), *read_flags(flags_s.at[slot])

        def step(t: Index, parity: int, state: State) -> State:
            su, (totals, live, carries_state) = matmul(w_s, h_s.at[1 - parity], lambda: take(t))
            totals[: len(su)] = [
                x + zero_unless(carries_state, s) for x, s in zip(totals, su, strict=False)
            ]

            def update(old: State) -> tuple[State, None]:
                memory, h = rewritten(lambda: cell.update(old[1], *_activate(cell, totals)))
                return (h, memory), None

            (h, memory), _ = advance(update, state, cell.initial_state, live, carries_state)
            h_s[parity, units] = h.astype(dtype)
            _stage_tiles(m_s, parity, jax.tree.leaves(state[1]))
            _stage_tiles(totals_s, parity, totals)
            plgpu.commit_smem()
            own = h_s.at[parity, units]
            for d in range(1, blocks):
                send(own, own, mailbox, parity, lax.rem(k + d, blocks))
            plgpu.copy_smem_to_gmem(own, hs_g.at[t, units, sequences])
            plgpu.copy_smem_to_gmem(m_s.at[parity], ms_g.at[t, memory_rows, sequences])
            plgpu.copy_smem_to_gmem(totals_s.at[parity], totals_g.at[t, rows, sequences])
            fetch(t + stages)
            plgpu.wait_smem_to_gmem(3, wait_read_only=True)
            if blocks > 1:
                receive(mailbox, t, parity, blocks - 1, dtype)
            return h, memory

        plgpu.copy_gmem_to_smem(ut_g.at[pl.ds(k * R, R)], w_s, start)
        plgpu.copy_gmem_to_smem(h0_g.at[:, sequences], h_s.at[1], start)
        _begin(fetch, stages, start, mailbox)
        state = read(h_s.at[1, units]), _read_memory(cell, m0_g, k, sequences)
        _, memory = tiles.loop_by_parity(T, step, state)
        _drain(arrived, stages)
        _write_memory(memory, m_s.at[0, tile(0)], m_g, k, sequences)
        close_mailbox()

    outputs = [
        ((T, H, B), dtype),
        ((T, *memory0.shape), F32),
        (xw.shape, dtype),
        (memory0.shape, F32),
    ]
    scratch = [
        smem((R, H), dtype),
        smem((2, H, SEQUENCES), dtype),
        smem((stages, G, SEQUENCES), dtype),
        plgpu.SMEM((stages, 2, SEQUENCES), F32),
        smem((2, M, SEQUENCES), F32),
        smem((2, G, SEQUENCES), dtype),
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        MAILBOX,
    ]
    return tiles.launch(body, cell, H, B, outputs, scratch)(xw, ut, h0, memory0, flags)


def backward(
    cell: Cell, d_hs: Array, d_memory: Array, memories: Array, totals: Array, u: Array, flags: Array
) -> list[Array]:
    """The gradients of the gate totals, the first `h` and the first memory.

    Each block multiplies its own gates' gradients, and sends every peer that peer's share.
    """
    (T, H, B), dtype = d_hs.shape, u.dtype
    blocks, (G, R, M), stages = H // UNITS, _block_rows(cell), _stages(cell)

    def body(*refs: Ref) -> None:
        dhs_g, dm_g, ms_g, totals_g, u_g, flags_g, d_g, dh0_g, dm0_g, *shared = refs
        w_s, d_s, out_s, in_s, dy_s, m_s, totals_s, flags_s, start, arrived, mailbox = shared
        k, sequences = tiles.position()
        units, rows, memory_rows = tile(k), pl.ds(k * G, G), pl.ds(k * M, M)

        def fetch(n: Index) -> None:
            at, slot = jnp.maximum(T - 1 - n, 0), n % stages
            for source, target, part in [
                (dhs_g, dy_s, units),
                (ms_g, m_s, memory_rows),
                (totals_g, totals_s, rows),
                (flags_g, flags_s, slice(None)),
            ]:
                plgpu.copy_gmem_to_smem(
                    source.at[at, part, sequences], target.at[slot], arrived.at[slot]
                )

        def take(n: Index) -> PyTree:
            """Everything in step n's gradient that does not depend on later steps."""
            slot = n % stages
            plgpu.barrier_wait(arrived.at[slot])
            live, carries_state = read_flags(flags_s.at[slot])
            memory = _as_memory(cell, _read_tiles(m_s, slot))
            totals = _read_tiles(totals_s, slot)

            def prepare() -> Callable:
                pull = step_pullback(cell, memory, _activate(cell, totals), live, carries_state)
                return rewrite(pull, totals[0], memory)

            return rewritten(prepare), read(dy_s.at[slot]), carries_state

        def apply(parity: int, taken: PyTree, d_h: Array, d_memory: Memory) -> PyTree:
            pull, d_output, carries_state = taken
            (d_h, d_memory), d_totals = pull(d_h + d_output, d_memory)
            _stage_tiles(d_s, parity, [d_totals[j] for j in gate_order(cell)])
            plgpu.commit_smem()
            return d_h, d_memory, carries_state.astype(F32)

        def exchange(
            n: Index,
            parity: int,
            d_h: Array,
            carries_state: Array,
            next_inputs: Callable[[], PyTree],
        ) -> PyTree:
            def meanwhile() -> None:
                plgpu.copy_smem_to_gmem(d_s.at[parity], d_g.at[T - 1 - n, rows, sequences])
                fetch(n + stages)
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)

            shares, _ = matmul(w_s, d_s.at[parity, pl.ds(0, R)], meanwhile)
            if blocks == 1:
                return d_h + carries_state * shares[0], next_inputs()
            for j, share in enumerate(shares):
                out_s[parity, j] = share.astype(dtype)
            plgpu.commit_smem()
            for d in range(1, blocks):
                peer = lax.rem(k + d, blocks)
                send(out_s.at[parity, peer], in_s.at[parity, d - 1], mailbox, parity, peer)
            taken = next_inputs()
            receive(mailbox, n, parity, blocks - 1, dtype)
            others = (read(in_s.at[parity, j]) for j in range(blocks - 1))
            return d_h + carries_state * sum(others, read(out_s.at[parity, k])), taken

        def step(n: Index, parity: int, carry: PyTree) -> PyTree:
            d_h, d_memory, carries_state = carry
            d_h, taken = exchange(n, parity, d_h, carries_state, lambda: take(n + 1))
            return apply(1 - parity, taken, d_h, d_memory)

        plgpu.copy_gmem_to_smem(u_g.at[:, pl.ds(k * R, R)], w_s, start)
        _begin(fetch, stages, start, mailbox)
        first = apply(0, take(0), tiles.zeros(), _read_memory(cell, dm_g, k, sequences))
        d_h, d_memory, carries_state = tiles.loop_by_parity(T - 1, step, first)
        d_h, _ = exchange(T - 1, (T - 1) % 2, d_h, carries_state, lambda: None)
        _drain(arrived, stages)
        tiles.write(d_h, m_s.at[0, tile(0)], dh0_g.at[units, sequences])
        _write_memory(d_memory, m_s.at[1, tile(0)], dm0_g, k, sequences)
        close_mailbox()

    outputs = [(totals.shape, dtype), ((H, B), F32), (d_memory.shape, F32)]
    scratch = [
        smem((H, R), dtype),
        smem((2, G, SEQUENCES), dtype),
        *[smem((2, blocks, UNITS, SEQUENCES), dtype)] * 2,
        smem((stages, UNITS, SEQUENCES), dtype),
        smem((stages, M, SEQUENCES), F32),
        smem((stages, G, SEQUENCES), dtype),
        plgpu.SMEM((stages, 2, SEQUENCES), F32),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=4, num_barriers=stages),
        MAILBOX,
    ]
    return tiles.launch(body, cell, H, B, outputs, scratch)(
        d_hs, d_memory, memories, totals, u, flags
    )


def _block_rows(cell: Cell) -> list[int]:
    """How many rows a block has of all gates, of the recurrent gates, and of memory."""
    return [
        len(part) * UNITS for part in (cell.gates, cell.recurrent, jax.tree.leaves(cell.initial))
    ]


def _stages(cell: Cell) -> int:
    """How many steps ahead the inputs are fetched. Several memories leave room for only two."""
    return 3 if len(jax.tree.leaves(cell.initial)) == 1 else 2


def _begin(fetch: Callable[[Index], None], stages: int, start: Ref, mailbox: Ref) -> None:
    for t in range(stages):
        fetch(t)
    plgpu.barrier_wait(start)
    open_mailbox(mailbox)


def _drain(arrived: Ref, stages: int) -> None:
    """Wait for the fetches that ran past the last step."""
    for slot in range(stages):
        plgpu.barrier_wait(arrived.at[slot])


def _activate(cell: Cell, totals: list[Array]) -> list[Array]:
    """From totals in the kernels' order to gates in the cell's."""
    total = dict(zip(gate_order(cell), totals, strict=True))
    apply = activate_by_tanh if cell.tolerates_rounded_gates else activate
    return [apply(name, total[j]) for j, name in enumerate(cell.gates)]


def _read_tiles(buffer: Ref, slot: Index) -> list[Array]:
    return [read(buffer.at[slot, tile(j)]) for j in range(buffer.shape[1] // UNITS)]


def _stage_tiles(buffer: Ref, slot: int, values: list[Array]) -> None:
    for j, value in enumerate(values):
        buffer[slot, tile(j)] = value.astype(buffer.dtype)


def _as_memory(cell: Cell, parts: list[Array]) -> Memory:
    return jax.tree.unflatten(jax.tree.structure(cell.initial), parts)


def _read_memory(cell: Cell, source: Ref, k: Array, sequences: pl.Slice | slice) -> Memory:
    count = len(jax.tree.leaves(cell.initial))
    parts = [read(source.at[tile(k * count + j), sequences], False) for j in range(count)]
    return _as_memory(cell, parts)


def _write_memory(
    memory: Memory, staging: Ref, target: Ref, k: Array, sequences: pl.Slice | slice
) -> None:
    parts = jax.tree.leaves(memory)
    for j, part in enumerate(parts):
        tiles.write(part, staging, target.at[tile(k * len(parts) + j), sequences])
