"""A call of each deterministic operator, and the same in NumPy or SciPy."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, optimize, special

import nnlib as nn


class Case(NamedTuple):
    """`shapes` has a word for each array: a digit for each axis, then `+` if it lies in (0, 1)."""

    shapes: str
    oracle: Callable
    call: Callable = lambda operator, *arrays: operator(*arrays)
    slope: float | None = None  # The gradient is this times the identity, not the true one.


def given(*settings, **named):
    return lambda operator, *arrays: operator(*arrays, *settings, **named)


def listed(operator, *arrays):
    return operator(list(arrays))


def root(function):
    return optimize.brentq(function, -50, 50, xtol=1e-15)


@functools.partial(np.vectorize, signature="(n)->(n)")
def sparsemax(x):
    return np.maximum(x - root(lambda tau: np.maximum(x - tau, 0).sum() - 1), 0)


@functools.partial(np.vectorize, signature="(n),(n)->(n)")
def constrained_softmax(x, u):
    return np.minimum(u, np.exp(x + root(lambda s: np.minimum(u, np.exp(x + s)).sum() - 1)))


def sparsemax_loss(x):
    p, q = sparsemax(x), np.array([0.5, 0, 0, 0.5])
    return np.sum((p - q) * x + (q**2 - p**2) / 2, -1)


def hinge(x, index, m):
    rows = zip(x, index, strict=True)
    return np.array([np.maximum(np.delete(row, i) - row[i] + m, 0).sum() for row, i in rows])


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


def doubled_identity(x):
    return 2 * jnp.eye(x.shape[-1], dtype=jnp.result_type(x))[None]


def patches(x, fill):
    """The 3 x 2 windows of a 4 x 5 image at stride (2, 2), padded by hand."""
    padded = np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (3, 2), (1, 2))[:, ::2, ::2]


def kmax_pooling(x):
    return np.take_along_axis(x, np.sort(np.argsort(-x, 0, kind="stable")[:3], 0), 0)


# fmt: off
CASES = {
    "input": Case("23", lambda x: x.reshape(3, 2), given([3, 2])),
    "sparse_input": Case("2", lambda v: np.array([[0.5, 0.5, v[0]], [v[1], 0.5, 0.5]]),
        lambda operator, v: operator((2, 3), [4, 1], v, 0.5, order="F")),
    "parameter": Case("3", lambda x: x),
    "const_parameter": Case("3", lambda x: x, slope=0),
    "nobackprop": Case("3", lambda x: x, slope=0),
    "lookup": Case("423", lambda t: t[np.array([[1, 1], [3, 0]])], given([[1, 1], [3, 0]])),
    "const_lookup": Case("32", lambda t: t[[2, 2, 0]], given([2, 2, 0]), slope=0),
    "flip_gradient": Case("3", lambda x: x, slope=-1),
    "scale_gradient": Case("3", lambda x: x, given(0.25), slope=0.25),
    "argmax": Case("32", lambda x: 1.0 * (x == x.max(0)), given(0), slope=1),
    "assign": Case("31 4", lambda x, y: np.tile(y, (3, 1))),

    "negate": Case("3", np.negative),
    "add": Case("31 4", np.add),
    "subtract": Case("4 31", np.subtract),
    "cmult": Case("31 4", np.multiply),
    "cdiv": Case("31 4+", np.divide),
    "scale": Case("3", lambda x: 2.5 * x, given(2.5)),
    "pow": Case("31+ 4", np.power),
    "min": Case("31 4", np.minimum),
    "max": Case("31 4", np.maximum),
    "square": Case("3", np.square),
    "cube": Case("3", lambda x: x * x * x),
    "sqrt": Case("3+", np.sqrt),
    "exp": Case("3", np.exp),
    "log": Case("3+", np.log),
    "tanh": Case("3", np.tanh),
    "erf": Case("3", special.erf),
    "abs": Case("8", np.abs),
    "lgamma": Case("8", special.gammaln),
    "logistic": Case("3", special.expit),
    "rectify": Case("8", lambda x: np.maximum(x, 0)),
    "elu": Case("8 21+", elu),
    "selu": Case("8", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    "silu": Case("8 21", lambda x, beta: x * special.expit(beta * x)),
    "softsign": Case("8", lambda x: x / (1 + abs(x))),
    "esum": Case("31 4 34", lambda x, y, z: x + y + z, listed),
    "average": Case("31 4 34", lambda x, y, z: (x + y + z) / 3, listed),
    "emax": Case("31 4 34", lambda *xs: np.max(np.broadcast_arrays(*xs), 0), listed),
    "logsumexp": Case("31 4 34", lambda *xs: np.log(sum(map(np.exp, xs))), listed),

    "matmul": Case("2134 242", np.matmul),
    "affine_transform": Case("3 34 24 232 2",
        lambda b, w, x, v, y: b + x @ w.T + v @ y, listed),
    "colwise_add": Case("34 23", lambda x, b: x + b[..., None]),
    "dot_product": Case("214 34", lambda x, y: (x * y).sum(-1)),
    "trace_of_product": Case("234 234", lambda x, y: np.trace(x @ y.swapaxes(1, 2), 0, 1, 2)),
    "inverse": Case("233+", lambda x: np.linalg.inv(x + 2 * np.eye(3)),
        lambda operator, x: operator(x + doubled_identity(x))),
    "logdet": Case("233+", lambda x: np.log(np.linalg.det(x + 2 * np.eye(3))),
        lambda operator, x: operator(x + doubled_identity(x))),
    "contract3d_1d": Case("234 54 23", lambda x, y, b: np.tensordot(y, x, (1, 2)) + b),
    "contract3d_1d_1d": Case("234 4 53 2", lambda x, y, z, b: z @ (x @ y).T + b),
    "circ_conv": Case("25 5", lambda u, v: u @ linalg.circulant(v).T),
    "circ_corr": Case("24 4", lambda u, v: u @ np.array([np.roll(v, -i) for i in range(4)])),

    "softmax": Case("32", lambda x: special.softmax(x, 0), given(0)),
    "log_softmax": Case("24", lambda x: special.log_softmax(x, -1)),
    "sparsemax": Case("26", sparsemax),
    "constrained_softmax": Case("36 6+", lambda x, u: constrained_softmax(x, u / 2),
        lambda operator, x, u: operator(x, u / 2)),
    "layer_norm": Case("24 4 314",
        lambda x, g, b: g * (x - x.mean(-1)[:, None]) / (x.std(-1)[:, None] + 1e-8) + b),
    "weight_norm": Case("34 4", lambda w, g: g * w / np.linalg.norm(w, axis=0), given(0)),

    "squared_norm": Case("24", lambda x: np.linalg.norm(x, axis=-1) ** 2),
    "l2_norm": Case("24", lambda x: np.linalg.norm(x, axis=-1)),
    "squared_distance": Case("24 4", lambda x, y: np.linalg.norm(x - y, axis=-1) ** 2),
    "l1_distance": Case("24 4", lambda x, y: np.linalg.norm(x - y, 1, -1)),
    "huber_distance": Case("28 8 2+", lambda x, y, c: special.huber(c[:, None], x - y).sum(-1)),
    "binary_log_loss": Case("24+ 4+",
        lambda x, y: -(special.xlogy(y, x) + special.xlog1py(1 - y, -x)).sum(-1)),
    "pickneglogsoftmax": Case("24",
        lambda x: -special.log_softmax(x, -1)[[0, 1], [[3, 0], [1, 1]]], given([[3, 0], [1, 1]])),
    "hinge": Case("25", lambda x: hinge(x, [3, 0], 0.7), given([3, 0], m=0.7)),
    "hinge_dim": Case("52", lambda x: hinge(x.T, [4, 0], 1), given([4, 0])),
    "sparsemax_loss": Case("24", sparsemax_loss, given([3, 0, 3])),
    "pairwise_rank_loss": Case("31 4", lambda x, y: np.maximum(0.3 - x + y, 0), given(0.3)),
    "poisson_loss": Case("3", lambda x: np.exp(x) - [0, 1, 4] * x + np.log([1, 1, 24]),
        given([0, 1, 4])),

    "sum_elems": Case("23", np.sum),
    "sum_dim": Case("234", lambda x: x.sum((0, 2)), given([0, -1])),
    "sum_batches": Case("23", lambda x: x.sum(0)),
    "mean_elems": Case("23", lambda x: x.mean(1), given(axis=1)),
    "mean_dim": Case("234", lambda x: x.mean(1), given(-2)),
    "mean_batches": Case("23", lambda x: x.mean(0)),
    "moment_elems": Case("23", lambda x: np.mean(x**3), given(3)),
    "moment_dim": Case("23", lambda x: np.mean(x**6, 1), given(1, 6)),
    "moment_batches": Case("23", lambda x: x.mean(0), given(1)),
    "std_elems": Case("23", np.std),
    "std_dim": Case("234", lambda x: x.std((0, 2)), given((2, 0))),
    "std_batches": Case("42", lambda x: x.std(0)),
    "sum_rows": Case("234", lambda x: x.sum(1)),
    "sum_cols": Case("234", lambda x: x.sum(2)),
    "average_cols": Case("234", lambda x: x.mean(2)),
    "max_dim": Case("234", lambda x: x.max(1), given(1)),
    "min_dim": Case("23", lambda x: x.min(1)),
    "logsumexp_dim": Case("32", lambda x: special.logsumexp(x, 0), given(0)),
    "cumsum": Case("32", lambda x: x.cumsum(0), given(0)),

    "pick": Case("32", lambda x: x[[[2, 0], [1, 1], [2, 2]], [0, 1]],
        given([[2, 0], [1, 1], [2, 2]], axis=0)),
    "pick_range": Case("42", lambda x: x[1:3], given(1, 3, -2)),
    "pick_batch_elem": Case("32", lambda x: x[2], given(2)),
    "pick_batch_elems": Case("32", lambda x: x[[2, 2, 0]], given((2, 2, 0))),
    "select_rows": Case("234", lambda x: x[:, [2, 2]], given(np.array([2, 2], np.uint8))),
    "select_cols": Case("234", lambda x: x[..., [3, 0]], given([3, 0])),
    "reshape": Case("23", lambda x: x.T.reshape(2, 3).T, given([-1, 2], "F")),
    "transpose": Case("2342", lambda x: np.einsum("bijk->bkij", x), given([2, 0, 1])),
    "concatenate": Case("234 14", lambda x, y: np.hstack([x, [y, y]]),
        lambda operator, *xs: operator(xs, 1)),
    "concatenate_cols": Case("232 3", lambda x, y: np.dstack([x, [y, y]]), listed),
    "concatenate_to_batch": Case("23 13", lambda *xs: np.vstack(xs), listed),

    "conv2d": Case("2452 3223 3", lambda x, f, b: np.einsum("...cij,ijco", patches(x, 0), f) + b,
        given(stride=[2, 2], is_valid=False)),
    "maxpooling2d": Case("2452", lambda x: patches(x, -np.inf).max((-2, -1)),
        given([3, 2], [2, 2], is_valid=False)),
    "filter1d_narrow": Case("235 324",
        lambda x, f: np.einsum("bitj,ijq->bqt", sliding_window_view(x, 2, -1), f)),
    "kmax_pooling": Case("62", kmax_pooling, given(3, 0)),
    "fold_rows": Case("262", lambda x: x[:, ::3] + x[:, 1::3] + x[:, 2::3], given(3)),
    "kmh_ngram": Case("29", lambda x: sliding_window_view(x, 7, -1).sum(-1), given(7)),
}
# fmt: on


def prepared(name, seed=0):
    """The operator as a function of arrays, and float64 arrays for it that bfloat16 can hold."""
    rng, arrays = np.random.default_rng(seed), []
    # Distinct values, so that no finite difference straddles a tie.
    signed = iter(rng.permutation(np.arange(-255, 256, 2)) / 128)
    for word in CASES[name].shapes.split():
        shape = [int(digit) for digit in word.rstrip("+")]
        if word.endswith("+"):
            arrays.append(rng.integers(40, 216, shape) / 256)
        else:
            arrays.append(np.reshape(list(itertools.islice(signed, np.prod(shape))), shape))
    return functools.partial(CASES[name].call, getattr(nn, name)), arrays
