"""Linear recurrences, and the layers on them, as float64 NumPy loops over steps."""

import jax
import numpy as np
from recurrent_oracle import random_like
from scipy.special import expit


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, complex if np.iscomplexobj(x) else float), tree)


def loop(step, inputs, state, mask=None, reset=None, reverse=False):
    """`state, output = step(state, *inputs)` on each piece of live steps between two resets."""
    inputs, state = wide((inputs, state))
    batch, steps = jax.tree.leaves(inputs)[0].shape[:2]
    mask = np.ones((batch, steps), bool) if mask is None else mask
    reset = np.zeros((batch, steps), bool) if reset is None else reset

    def at(tree, *index):
        return jax.tree.map(lambda x: x[index], tree)

    with np.errstate(all="ignore"):
        like = step(at(state, 0), *at(inputs, 0, 0))[1]
    outputs, finals, order = np.zeros((batch, steps, *like.shape), like.dtype), [], 1 - 2 * reverse
    for row in range(batch):
        live, current = np.flatnonzero(mask[row]), at(state, row)
        pieces = [piece for piece in np.split(live, np.flatnonzero(reset[row, live])) if len(piece)]
        for n, piece in enumerate(pieces[::order]):
            if n or (not reverse and reset[row, piece[0]]):
                current = jax.tree.map(np.zeros_like, current)
            for t in piece[::order]:
                given = (None if x is None else x[row, t] for x in inputs)
                current, outputs[row, t] = step(current, *given)
        finals.append(current)
    return outputs, jax.tree.map(lambda *parts: np.stack(parts), *finals)


def diagonal(h, a, b):
    return (a * h + b,) * 2


def attention(S, q, k, v, log_decay=None, beta=None):
    if log_decay is not None:
        S = np.exp(log_decay).reshape(len(S), -1, 1) * S
    if beta is not None:
        v = beta[:, None] * (v - np.einsum("hk,hkv->hv", k, S))
    S = S + k[:, :, None] * v[:, None]
    return S, np.einsum("hk,hkv->hv", q, S)


def affine(linear, x, heads=None):
    y = x @ linear.weight + linear.bias
    return y if heads is None else y.reshape(heads, -1)


def gate_totals(layer, x):
    (weights,) = layer.weights
    return (x @ weights.input + weights.bias).reshape(-1, layer.hidden_size)


def mingru(layer, state, x):
    z, n = gate_totals(layer, x)
    state = state + expit(z) * (np.where(n < 0, expit(n), n + 0.5) - state)
    return state, state[0]


def rglru(layer, state, x):
    r, i, u = gate_totals(layer, x)
    a = expit(-layer.weights[0].parameters["decay"]) ** (8 * expit(r))
    state = a * state + np.sqrt(1 - a**2) * expit(i) * u
    return state, state[0]


def slstm(layer, state, x):
    """With no stabiliser: `state` is the paper's `(h, c, n)`."""
    (h, c, n), size = state, layer.hidden_size // layer.heads
    blocks = layer.weights[0].recurrent.reshape(size, 4, layer.heads, size)
    from_h = np.einsum("ki,igko->gko", h.reshape(-1, size), blocks).reshape(4, -1)
    i, f, z, o = gate_totals(layer, x) + from_h
    c, n = expit(f) * c + np.exp(i) * np.tanh(z), expit(f) * n + np.exp(i)
    h = expit(o) * c / n
    return (h, c, n), h[0]


def lru(layer, h, x):
    b, c = (m[0] + 1j * m[1] for m in (layer.input, layer.output))
    h = np.exp(1j * np.exp(layer.log_phase) - np.exp(layer.log_rate)) * h
    h = h + np.exp(layer.log_gain) * (x @ b)
    return h, (h @ c).real + x @ layer.skip


def mlstm(layer, state, x):
    """With no stabiliser, which float64 does not need: `state` is the paper's `(C, n)`."""
    q, k, v = (affine(each, x, layer.heads) for each in (layer.query, layer.key, layer.value))
    i = np.exp(affine(layer.input_gate, x))[:, None]
    f = expit(affine(layer.forget_gate, x))[:, None]
    c = f[..., None] * state[0] + (i * k)[..., None] * v[:, None]
    n, q = f * state[1] + i * k, q / np.sqrt(q.shape[1])
    h = np.einsum("hk,hkv->hv", q, c) / np.maximum(abs((q * n).sum(1, keepdims=True)), 1)
    h = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-6)
    return (c, n), expit(affine(layer.output_gate, x)) * layer.gain * h.ravel()


def gated_delta_net(layer, S, x):
    linears = layer.query, layer.key, layer.value, layer.output_gate
    q, k, v, gate = (a * expit(a) for a in (affine(each, x, layer.heads) for each in linears))
    q, k = (a / np.sqrt((a**2).sum(1, keepdims=True) + 1e-6) for a in (q, k))
    log_decay = -np.exp(layer.log_rate) * np.logaddexp(0, affine(layer.step_size, x))
    beta = expit(affine(layer.beta, x)) * (1 + layer.negative_eigenvalues)
    S, h = attention(S, q / np.sqrt(q.shape[1]), k, v, log_decay, beta)
    return S, (gate * h / np.sqrt((h**2).mean(1, keepdims=True) + 1e-6)).ravel() * layer.gain


def flags(seed, batch, steps, masked=True, resets=True):
    rng = np.random.default_rng(seed)
    mask, reset = rng.random((2, batch, steps)) < np.reshape([0.7, min(0.2, 3 / steps)], (2, 1, 1))
    return {"mask": mask if masked else None, "reset": reset if resets else None}


def poisoned(x, mask):
    """NaN at dead steps."""
    if x is None or mask is None:
        return x
    return np.where(mask.reshape(*mask.shape, *[1] * (x.ndim - 2)), x, np.nan).astype(x.dtype)


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to each array's largest entry, since these are long sums."""
    for a, b in zip(*map(jax.tree.leaves, wide((actual, expected))), strict=True):
        assert a.shape == b.shape and np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, abs(b).max(initial=0)))


def assert_matches(function, oracle, arguments, tolerance=2e-5):
    """Values, and each argument's gradient along a random direction by central differences."""
    expected = oracle(*wide(arguments))
    cotangents = random_like(jax.eval_shape(function, *arguments), 1)

    @jax.jit
    def with_gradients(*arguments):
        results, pullback = jax.vjp(function, *arguments)
        return results, pullback(cotangents)

    results, gradients = with_gradients(*arguments)
    assert_close(results, expected, tolerance)

    def dot(xs, ys):
        pairs = zip(*map(jax.tree.leaves, wide((xs, ys))), strict=True)
        return np.concatenate([(x * y).real.ravel() for x, y in pairs])

    for n, gradient in enumerate(gradients):
        if gradient is None:
            continue
        direction = wide(random_like(gradient, 2))

        def moved(step, n=n, direction=direction):
            given = list(wide(arguments))
            given[n] = jax.tree.map(lambda x, d: x + step * d, given[n], direction)
            return dot(oracle(*given), cotangents)

        terms, slope = dot(gradient, direction), (moved(1e-6) - moved(-1e-6)).sum() / 2e-6
        assert np.isfinite(terms).all(), f"argument {n}"
        assert abs(terms.sum() - slope) <= 10 * tolerance * max(1, np.linalg.norm(terms)), n
