"""Recurrent layers as float64 NumPy loops over one sequence at a time, and layers to test."""

import os
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.special import expit

import nnlib as nn

# The compiler's options as users have them, which conftest.py turns off.
OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
if "xla_cpu_use_fusion_emitters" in os.environ.get("XLA_FLAGS", ""):
    OPTIMISED["xla_cpu_use_fusion_emitters"] = True


def slstm(memory, z, i, f, o, np=jnp):
    """Beck et al. (2024): exponential gates, with a normaliser and a stabiliser."""
    c, n, m = memory
    new_m = np.maximum(f + m, i)
    i, f = np.exp(i - new_m), np.exp(f + m - new_m)
    c, n = f * c + i * z, f * n + i
    return (c, n, new_m), o * c / n


def coupled(memory, forget, candidate, output, np=jnp):
    memory = forget * memory + (1 - forget) * candidate
    return memory, output * np.tanh(memory)


def scattered(memory, a, decay, b, c, np=jnp):
    memory = decay * memory + a * np.tanh(b)
    return memory, memory * c


def decaying(memory, gate, x, *, decay, shift, np=jnp):
    memory = np.exp(-decay * decay * gate) * memory + x
    return memory, np.cos(memory + shift)


LEARNED = dict.fromkeys(["shift", "decay"], jax.nn.initializers.normal(1.0))
SLSTM = nn.Cell(slstm, ("tanh", None, None, "sigmoid"), initial=(0.0, 0.0, -np.inf))
COUPLED = nn.Cell(coupled, ("sigmoid", "tanh", "sigmoid"))
# One gate of each kind: input only, bias only, both, and recurrent only.
SCATTERED = nn.Cell(
    scattered, ("tanh", "sigmoid", None, "tanh"), inputs=(0, 2), recurrent=(2, 3), initial=0.5
)
DECAYING = nn.Cell(decaying, ("sigmoid", None), recurrent=(), parameters=LEARNED)
FED_BACK = nn.Cell(decaying, ("hard_sigmoid", "relu"), parameters=LEARNED)
CELLS = {"slstm": SLSTM, "coupled": COUPLED, "scattered": SCATTERED}
CELLS |= {"decaying": DECAYING, "fed back": FED_BACK}
NAMED = {
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda a: a.clip(0),
    "hard_sigmoid": lambda a: (a + 3).clip(0, 6) / 6,
    "keras2_hard_sigmoid": lambda a: (a + 2.5).clip(0, 5) / 5,
    None: lambda a: a,
}


def make(kind, input_size=3, hidden_size=4, **options):
    """A layer with every parameter random, drawn by NumPy because that compiles nothing."""

    def init(key):
        if kind in CELLS:
            return nn.Recurrent.init(key, CELLS[kind], input_size, hidden_size, **options)
        return getattr(nn, kind.upper()).init(key, input_size, hidden_size, **options)

    layer = random_like(jax.eval_shape(init, jax.random.key(0)), scale=hidden_size**-0.5)
    # An sLSTM divides by one of its memories.
    positive = [w._replace(initial=jax.tree.map(np.abs, w.initial)) for w in layer.weights]
    return replace(layer, weights=tuple(positive))


@st.composite
def settings_of_a_step(draw, kinds=("lstm", "gru", "rnn", *CELLS), head_sizes=(3, 5)):
    """The arguments of `make`, for any combination of what changes a step's equations."""
    kind, heads = draw(st.sampled_from(kinds)), draw(st.sampled_from([1, 1, 2, 3]))
    heads = 1 if kind == "decaying" else heads
    size, activations = (
        st.sampled_from(head_sizes).map(lambda n: n * heads),
        st.sampled_from(list(NAMED)),
    )
    options = {"kind": kind, "hidden_size": draw(size), "heads": heads}
    options |= {name: draw(st.booleans()) for name in ("layer_norm", "learn_initial_state")}
    options |= {"bias": not draw(st.booleans()), "zoneout": draw(st.sampled_from([0, 0.3]))}
    if kind in ("lstm", "gru", "rnn"):
        options["activation"] = draw(st.just("tanh") | activations)
    if kind in ("lstm", "gru"):
        options["gate_activation"] = draw(
            st.sampled_from([n for n in NAMED if "sigmoid" in str(n)])
        )
    if kind == "lstm":
        options |= {"peephole": draw(st.booleans()), "projection": draw(st.none() | size)}
    if kind == "gru":
        options["reset_after"] = draw(st.booleans())
    return options


def random_like(tree, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)

    def draw(x):
        values = rng.normal(size=x.shape)
        if np.iscomplexobj(x):
            values = values + 1j * rng.normal(size=x.shape)
        return (scale * values).astype(x.dtype)

    return jax.tree.map(draw, tree)


def drawn(init, *arguments, **options):
    """What `init` makes, with every parameter drawn by NumPy, because that compiles nothing."""
    shapes = jax.eval_shape(lambda: init(jax.random.key(0), *arguments, **options))
    return random_like(shapes, scale=0.5)


def random_state(layer, batch=None):
    """Positive, because an sLSTM divides by one of its memories."""
    return jax.tree.map(np.abs, random_like(jax.eval_shape(lambda: layer.initial_state(batch)), 1))


def normal(*shape, seed=2, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_close(actual, expected, tolerance=2e-5):
    """The default allows for float32 rounding through a few steps and layers."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_close_with_dtypes(actual, expected, rtol=1e-7, atol=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol, atol, strict=True)


def scratch_bytes(function, *arguments):
    """The temporary memory of `function`, compiled as users compile it."""
    compiled = jax.jit(function).lower(*arguments).compile(OPTIMISED)
    return compiled.memory_analysis().temp_size_in_bytes


def dense(recurrent, H, P):
    """`[P, gates, H]`, with each head's block on the diagonal."""
    if recurrent is None:
        return np.zeros((P, 0, H))
    by_gate = np.split(recurrent, recurrent.shape[1] // H, 1)
    return np.stack([block_diag(*np.split(m, P // len(m), 1)) for m in by_gate], 1)


def step(layer, w, x, h, memory):
    """With zoneout as it is without a key."""
    new, rate = equations(layer, w, x, h, memory), layer.zoneout
    if not rate:
        return new
    return jax.tree.map(lambda o, n: n + rate * np.where(np.isinf(o), 0, o - n), (h, memory), new)


def equations(layer, w, x, h, memory):
    H, count = layer.hidden_size, len(layer.cell.gates)
    u, b = dense(w.recurrent, H, len(h)), np.zeros(count * H) if w.bias is None else w.bias
    xw, su, b = (x @ w.input).reshape(-1, H), np.tensordot(h, u, 1), b.reshape(-1, H)

    def gate(j, total):
        if w.gain is not None:
            total = w.gain.reshape(-1, H)[j] * (total - total.mean()) / np.sqrt(total.var() + 1e-5)
        return total + b[j]

    if isinstance(layer, nn.LSTM | nn.GRU):
        sigmoid, tanh = NAMED[layer.gate_activation], NAMED[layer.activation]
    if isinstance(layer, nn.LSTM):
        peep = np.zeros((3, H)) if w.peephole is None else w.peephole
        f, i = (sigmoid(gate(j, xw[j] + su[j] + peep[j] * memory)) for j in (0, 1))
        c = f * memory + i * tanh(gate(2, xw[2] + su[2]))
        h = sigmoid(gate(3, xw[3] + su[3] + peep[2] * c)) * tanh(c)
        return h if w.projection is None else h @ w.projection, c
    if isinstance(layer, nn.GRU):
        r, z = (sigmoid(gate(j, xw[j] + su[j])) for j in (0, 1))
        if layer.reset_after:
            n = tanh(gate(3, xw[2]) + r * gate(2, su[2]))
        else:
            n = tanh(gate(2, xw[2] + (r * h) @ u[:, 2]))
        return (n + z * (h - n),) * 2
    if isinstance(layer, nn.RNN):
        return (NAMED[layer.activation](gate(0, xw[0] + su[0])),) * 2
    totals = np.zeros_like(b)
    totals[list(layer.cell.inputs)] += xw
    totals[list(layer.cell.recurrent)] += su
    gates = [NAMED[name](gate(j, totals[j])) for j, name in enumerate(layer.cell.gates)]
    return layer.cell.update(memory, *gates, **w.parameters or {}, np=np)[::-1]


def first_state(layer, w, like):
    fixed = jax.tree.map(np.full_like, like, (0.0, layer.cell.initial))
    if w.initial is None:
        return fixed
    learned = w.initial if isinstance(w.initial, tuple) else (w.initial, w.initial)
    return jax.tree.map(lambda a, b: a if b is None else b, fixed, learned)


def run_sequence(layer, x, state, mask, reset):
    """Drop the dead steps, cut the rest at resets, and run the pieces one by one."""
    live = np.flatnonzero(mask)
    pieces = [p for p in np.split(live, np.flatnonzero(reset[live])) if len(p)]
    only_h = not isinstance(state, tuple)
    state, finals = (state, state) if only_h else tuple(state), []
    for depth in range(layer.layers):
        outputs = np.zeros((len(x), layer.directions, layer.output_size // layer.directions))
        for direction in range(layer.directions):
            index = depth * layer.directions + direction
            order = -1 if direction or layer.reverse else 1
            current = jax.tree.map(lambda part, index=index: part[index], state)
            for n, piece in enumerate(pieces[::order]):
                if n or (order == 1 and reset[piece[0]]):
                    current = first_state(layer, layer.weights[index], current)
                for t in piece[::order]:
                    current = step(layer, layer.weights[index], x[t], *current)
                    outputs[t, direction] = current[0]
            finals.append(current)
        x = outputs.reshape(len(x), -1)
    final = jax.tree.map(lambda *parts: np.stack(parts), *finals)
    return x, final[0] if only_h else final


def run_batch(layer, x, state, mask, reset):
    layer, x, state = jax.tree.map(lambda a: np.asarray(a, np.float64), (layer, x, state))
    rows = [
        run_sequence(layer, x[b], jax.tree.map(lambda part, b=b: part[b], state), mask[b], reset[b])
        for b in range(len(x))
    ]
    return jax.tree.map(lambda *parts: np.stack(parts), *rows)
