"""The work around the Hopper kernels, which Pallas cannot interpret, with the kernels emulated."""

import jax
import jax.numpy as jnp
import pytest
from gpu_cases import assert_matches_float64, case, with_gradients
from recurrent_oracle import assert_close

from cells.activations import activate
from cells.backends import hopper
from cells.backends.gpu import requirements
from cells.backends.hopper import passes
from cells.backends.hopper.layout import gate_order
from cells.backends.job import Target


def scan_in_kernel_layout(cell, nudges, xw, u, h0, memory0, flags, from_totals=False):
    """What the kernels compute, on [features, batch] arrays ordered (block, gate, unit)."""

    def split(packed, count):
        return list(packed.reshape(-1, count, 64, packed.shape[-1]).swapaxes(0, 1))

    def merge(parts):
        return jnp.stack(parts, 1).reshape(-1, parts[0].shape[-1])

    def step(state, inputs):
        nudge, total, (live, carries_state) = inputs
        initial = jax.tree.leaves(cell.initial_state)
        h, *memory = (
            jnp.where(carries_state > 0, a, b) for a, b in zip(state, initial, strict=True)
        )
        totals = split(total + nudge, len(cell.gates))
        for j, su in enumerate(split(u.T @ merge([h]), len(cell.recurrent))):
            # Saved totals already hold the product, so take only its gradient.
            totals[j] += su - jax.lax.stop_gradient(su) if from_totals else su
        gates = [activate(a, totals[gate_order(cell).index(j)]) for j, a in enumerate(cell.gates)]
        new_memory, new_h = cell.update(jax.tree.structure(cell.initial).unflatten(memory), *gates)
        pairs = zip([new_h, *jax.tree.leaves(new_memory)], [h, *memory], strict=True)
        new = [jnp.where(live > 0, a, b) for a, b in pairs]
        return new, (merge(new[:1]), merge(state[1:]), merge(totals))

    first = split(h0.astype("f"), 1) + split(memory0, len(memory0) // len(h0))
    last, (hs, memories, totals) = jax.lax.scan(step, first, (nudges, xw, flags))
    return hs.astype(u.dtype), memories, totals.astype(u.dtype), merge(last[1:])


def emulated_kernel(name, cell):
    def forward(xw, ut, *rest):
        assert xw.shape[2] % 16 == 0 and ut.shape[1] % 64 == 0
        return scan_in_kernel_layout(cell, jnp.zeros(xw.shape), xw, ut.T, *rest)

    def backward(d_hs, d_memory, memories, totals, u, flags):
        def run(nudges, h0, memory0):
            return scan_in_kernel_layout(cell, nudges, totals, u, h0, memory0, flags, True)[::3]

        _, pull = jax.vjp(run, jnp.zeros(totals.shape), jnp.zeros(d_hs.shape[1:]), memories[0])
        d_totals, d_h0, d_memory0 = pull((d_hs, d_memory))
        return d_totals.astype(u.dtype), d_h0, d_memory0

    return {"forward": forward, "backward": backward}[name]


@pytest.fixture(scope="module")
def pretend_hopper():
    unsupported_reason = hopper.unsupported_reason
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "kernel", emulated_kernel)
        patch.setattr(
            hopper, "unsupported_reason", lambda job, _: unsupported_reason(job, Target("cuda"))
        )
        patch.setattr(requirements, "OLDEST_JAX", (0,))
        yield
    jax.clear_caches()


@pytest.mark.parametrize(("kind", "width"), [("gru", 70), ("slstm", 65), ("scattered", 3)])
def test_padding_and_layout_around_emulated_kernels_match_the_float64_scan(
    pretend_hopper, kind, width
):
    arguments = case(kind, 5, 3, width, jnp.float16, reverse=True)
    got = with_gradients("hopper", *arguments)
    assert_matches_float64(got, *arguments)
    assert_close(*jax.tree.map(lambda part: part[0], (got[0][1], arguments[2])), 0)
