"""Recurrent layers as float64 NumPy loops over one sequence at a time, and layers to test."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import nnlib as nn

OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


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


SLSTM = nn.Cell(slstm, ("tanh", None, None, "sigmoid"), initial=(0.0, 0.0, -np.inf))
COUPLED = nn.Cell(coupled, ("sigmoid", "tanh", "sigmoid"))
# One gate of each kind: input only, bias only, both, and recurrent only.
SCATTERED = nn.Cell(
    scattered, ("tanh", "sigmoid", None, "tanh"), inputs=(0, 2), recurrent=(2, 3), initial=0.5
)
CELLS = {"slstm": SLSTM, "coupled": COUPLED, "scattered": SCATTERED}


def make(kind, input_size=3, hidden_size=4, **options):
    """A layer with every parameter random, drawn by NumPy because that compiles nothing."""

    def init(key):
        if kind in CELLS:
            return nn.Recurrent.init(key, CELLS[kind], input_size, hidden_size, **options)
        return getattr(nn, kind.upper()).init(key, input_size, hidden_size, **options)

    return random_like(jax.eval_shape(init, jax.random.key(0)), scale=hidden_size**-0.5)


def random_like(tree, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: (scale * rng.normal(size=x.shape)).astype(x.dtype), tree)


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


def step(layer, w, x, h, memory):
    H = layer.hidden_size
    xw, su, b = (a.reshape(-1, H) for a in (x @ w.input, h @ w.recurrent, w.bias))

    def gate(j, total):
        if w.gain is not None:
            total = w.gain.reshape(-1, H)[j] * (total - total.mean()) / np.sqrt(total.var() + 1e-5)
        return total + b[j]

    if isinstance(layer, nn.LSTM):
        peep = np.zeros((3, H)) if w.peephole is None else w.peephole
        f, i = (expit(gate(j, xw[j] + su[j] + peep[j] * memory)) for j in (0, 1))
        c = f * memory + i * np.tanh(gate(2, xw[2] + su[2]))
        h = expit(gate(3, xw[3] + su[3] + peep[2] * c)) * np.tanh(c)
        return h if w.projection is None else h @ w.projection, c
    if isinstance(layer, nn.GRU):
        r, z = (expit(gate(j, xw[j] + su[j])) for j in (0, 1))
        if layer.reset_after:
            n = np.tanh(gate(3, xw[2]) + r * gate(2, su[2]))
        else:
            n = np.tanh(gate(2, xw[2] + (r * h) @ w.recurrent[:, 2 * H :]))
        return (n + z * (h - n),) * 2
    named = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda a: a.clip(0), None: lambda a: a}
    if isinstance(layer, nn.RNN):
        return (named[layer.activation](gate(0, xw[0] + su[0])),) * 2
    totals = np.zeros_like(b)
    totals[list(layer.cell.inputs)] += xw
    totals[list(layer.cell.recurrent)] += su
    gates = [named[name](gate(j, totals[j])) for j, name in enumerate(layer.cell.gates)]
    return layer.cell.update(memory, *gates, np=np)[::-1]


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
                    current = jax.tree.map(np.full_like, current, (0.0, layer.cell.initial))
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
