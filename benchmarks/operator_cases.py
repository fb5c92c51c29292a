"""For each operator: its arguments, the plain JAX expression, and PyTorch's operator if any."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax, random

import nnlib as nn

try:
    import torch
    import torch.nn.functional as F
except ImportError:
    torch = None


class Case(NamedTuple):
    """`arguments` has a word for each array: a letter for each axis, then maybe `:` and a kind.

    The kinds are `unit` (in 0..1), `bound` (rows that sum to about 2), `definite`, `count`, and an
    axis letter for indices into that axis. `key` is a PRNG key, which PyTorch is not given.
    """

    arguments: str
    plain: Callable
    torch: Callable | None = None
    ours: Callable | None = None  # By default the operator, given the arrays alone.


def method(name, *args):
    """A call of the first array's method, since `torch` may be absent when the table is made."""
    return lambda x, *others: getattr(x, name)(*others, *args)


def listed(operator):
    return lambda *xs: operator(xs)


def dropped(mask_shape):
    return lambda k, x: jnp.where(random.bernoulli(k, 0.7, mask_shape(*x.shape)), x / 0.7, 0)


def drawn(operator, *settings):
    return lambda key, x: operator(key, x.shape, *settings)


def picked(x, index):
    return jnp.take_along_axis(x, index[:, None], -1)


def hinge(x, index):
    terms = jax.nn.relu(x - picked(x, index) + 1)
    return jnp.where(jnp.arange(x.shape[-1]) == index[:, None], 0, terms).sum(-1)


sparsemax = jax.vmap(optax.projections.projection_simplex)


def sparsemax_loss(x, index):
    p, q = lax.stop_gradient(sparsemax(x)), jax.nn.one_hot(index, x.shape[-1])
    return ((p - q) * x + (q**2 - p**2) / 2).sum(-1)


def constrained_softmax(x, u):
    """By sorting: entries are capped in the order of e^x/u."""
    weights = jax.nn.softmax(x)
    order = jnp.argsort(u / weights)
    w, bound = jnp.take_along_axis(weights, order, -1), jnp.take_along_axis(u, order, -1)
    scales = (1 - bound.cumsum(-1) + bound) / lax.cumsum(w, 1, reverse=True)
    return jnp.minimum(u, weights * picked(scales, jnp.argmax(scales * w <= bound, -1)))


def kmax_pooling(x):
    return jnp.take_along_axis(x, jnp.sort(lax.top_k(x, 4)[1]), -1)


def straight_through(x):
    return jax.nn.one_hot(x.argmax(-1), x.shape[-1]) + (x - lax.stop_gradient(x))


def circular(fft, conjugate):
    """`fft()` gives the module, since `torch` may be absent when the table is made."""
    return lambda u, v: fft().irfft(conjugate(fft().rfft(u)) * fft().rfft(v))


def convolved(layout, stride):
    return lambda x, f: lax.conv_general_dilated(x, f, stride, "VALID", dimension_numbers=layout)


def layer_norm(x, g, b):
    return g * (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-8) + b


def same(arguments, expression, ours=None):
    """An expression that reads the same in JAX and PyTorch."""
    return Case(arguments, expression, expression, ours)


# One row an operator reads better than the formatter's layout.
# fmt: off
CASES = {
    "input": same("bn", lambda x: x.reshape(-1), lambda x: nn.input(x, (-1,))),
    "sparse_input": Case("bn b", lambda x, v: jnp.zeros(x.size).at[jnp.arange(len(v)) * 3].set(v),
        None, lambda x, v: nn.sparse_input((x.size,), jnp.arange(len(v)) * 3, v)),
    "zeroes": Case("bn", jnp.zeros_like, lambda x: torch.zeros(x.shape),
        lambda x: nn.zeroes(x.shape)),
    "parameter": Case("bn", lambda x: x),
    "const_parameter": Case("bn", lax.stop_gradient),
    "nobackprop": Case("bn", lax.stop_gradient),
    "lookup": Case("nm bk:n", lambda t, i: t[i], lambda t, i: F.embedding(i, t)),
    "const_lookup": Case("nm bk:n", lambda t, i: lax.stop_gradient(t)[i],
        lambda t, i: F.embedding(i, t.detach())),
    "flip_gradient": Case("bn", lambda x: 2 * lax.stop_gradient(x) - x),
    "scale_gradient": Case("bn", lambda x: (x + lax.stop_gradient(x)) / 2, None,
        partial(nn.scale_gradient, lambd=0.5)),
    "argmax": Case("bn", straight_through),
    "assign": Case("bn n", lambda x, y: jnp.broadcast_to(y, x.shape), lambda x, y: y.expand_as(x)),

    "random_normal": Case("key bn", drawn(random.normal), lambda x: torch.randn(x.shape),
        drawn(nn.random_normal)),
    "random_bernoulli": Case("key bn", lambda k, x: 1.0 * random.bernoulli(k, 0.3, x.shape),
        lambda x: torch.empty(x.shape).bernoulli_(0.3), drawn(nn.random_bernoulli, 0.3)),
    "random_uniform": Case("key bn", drawn(random.uniform), lambda x: torch.rand(x.shape),
        drawn(nn.random_uniform)),
    "random_gumbel": Case("key bn", drawn(random.gumbel), None, drawn(nn.random_gumbel)),
    "noise": Case("key bn", lambda k, x: x + 0.5 * random.normal(k, x.shape),
        lambda x: x + 0.5 * torch.randn(x.shape), partial(nn.noise, stddev=0.5)),
    "dropout": Case("key bn", dropped(lambda b, n: (b, n)), lambda x: F.dropout(x, 0.3),
        partial(nn.dropout, p=0.3)),
    "dropout_dim": Case("key bn", dropped(lambda b, n: (1, n)), None,
        partial(nn.dropout_dim, axis=0, p=0.3)),
    "dropout_batch": Case("key bn", dropped(lambda b, n: (b, 1)), lambda x: F.dropout1d(x, 0.3),
        partial(nn.dropout_batch, p=0.3)),
    "block_dropout": Case("key bn", dropped(lambda b, n: ()), None,
        partial(nn.block_dropout, p=0.3)),

    "negate": same("bn", lambda x: -x),
    "add": same("bn bn", lambda x, y: x + y),
    "subtract": same("bn bn", lambda x, y: x - y),
    "cmult": same("bn bn", lambda x, y: x * y),
    "cdiv": same("bn bn:unit", lambda x, y: x / y),
    "scale": same("bn", lambda x: 3 * x, partial(nn.scale, c=3.0)),
    "pow": same("bn:unit bn", lambda x, y: x**y),
    "min": Case("bn bn", jnp.minimum, method("minimum")),
    "max": Case("bn bn", jnp.maximum, method("maximum")),
    "square": same("bn", lambda x: x**2),
    "cube": same("bn", lambda x: x**3),
    "sqrt": Case("bn:unit", jnp.sqrt, method("sqrt")),
    "exp": Case("bn", jnp.exp, method("exp")),
    "log": Case("bn:unit", jnp.log, method("log")),
    "tanh": Case("bn", jnp.tanh, method("tanh")),
    "erf": Case("bn", lax.erf, method("erf")),
    "abs": same("bn", abs),
    "lgamma": Case("bn:unit", lax.lgamma, method("lgamma")),
    "logistic": Case("bn", jax.nn.sigmoid, method("sigmoid")),
    "rectify": Case("bn", jax.nn.relu, method("relu")),
    "elu": Case("bn", jax.nn.elu, lambda x: F.elu(x)),
    "selu": Case("bn", jax.nn.selu, lambda x: F.selu(x)),
    "silu": Case("bn", jax.nn.silu, lambda x: F.silu(x)),
    "softsign": Case("bn", jax.nn.soft_sign, lambda x: F.softsign(x)),
    "esum": same("bn bn bn", lambda x, y, z: x + y + z, listed(nn.esum)),
    "average": same("bn bn bn", lambda x, y, z: (x + y + z) / 3, listed(nn.average)),
    "emax": Case("bn bn", jnp.maximum, method("maximum"), listed(nn.emax)),
    "logsumexp": Case("bn bn bn", lambda x, y, z: jnp.logaddexp(jnp.logaddexp(x, y), z),
        lambda x, y, z: x.logaddexp(y).logaddexp(z), listed(nn.logsumexp)),

    "matmul": same("bn nm", lambda x, y: x @ y),
    "affine_transform": Case("m mn bn", lambda b, w, x: x @ w.T + b,
        lambda b, w, x: F.linear(x, w, b), listed(nn.affine_transform)),
    "colwise_add": same("bn b", lambda x, b: x + b[:, None]),
    "dot_product": Case("bn bn", jnp.vecdot, lambda x, y: torch.linalg.vecdot(x, y)),
    "trace_of_product": same("kmm kmm", lambda x, y: (x * y).sum((1, 2))),
    "inverse": Case("mm:definite", jnp.linalg.inv, method("inverse")),
    "logdet": Case("mm:definite", lambda x: jnp.linalg.slogdet(x)[1], method("logdet")),
    "contract3d_1d": same("kmm m", lambda x, y: x @ y),
    "contract3d_1d_1d": same("kmm m m", lambda x, y, z: x @ y @ z),
    "circ_conv": Case("bn bn", circular(lambda: jnp.fft, lambda s: s),
        circular(lambda: torch.fft, lambda s: s)),
    "circ_corr": Case("bn bn", circular(lambda: jnp.fft, method("conj")),
        circular(lambda: torch.fft, method("conj"))),

    "softmax": Case("bn", jax.nn.softmax, method("softmax", -1)),
    "log_softmax": Case("bn", jax.nn.log_softmax, method("log_softmax", -1)),
    "sparsemax": Case("bn", sparsemax),
    "constrained_softmax": Case("bn bn:bound", constrained_softmax),
    "layer_norm": Case("bn n n", layer_norm, lambda x, g, b: F.layer_norm(x, g.shape, g, b, 1e-16)),
    "weight_norm": Case("bn n", lambda w, g: g * w / jnp.linalg.norm(w),
        lambda w, g: g * w / w.norm()),

    "squared_norm": same("bn", lambda x: (x**2).sum(-1)),
    "l2_norm": Case("bn", partial(jnp.linalg.norm, axis=-1), method("norm", 2, -1)),
    "squared_distance": same("bn bn", lambda x, y: ((x - y) ** 2).sum(-1)),
    "l1_distance": same("bn bn", lambda x, y: abs(x - y).sum(-1)),
    "huber_distance": Case("bn bn", lambda x, y: optax.huber_loss(x, y, delta=1.345).sum(-1),
        lambda x, y: F.huber_loss(x, y, "none", 1.345).sum(-1)),
    "binary_log_loss": Case("bn:unit bn:unit",
        lambda x, y: -(y * jnp.log(x) + (1 - y) * jnp.log(1 - x)).sum(-1),
        lambda x, y: F.binary_cross_entropy(x, y, reduction="none").sum(-1)),
    "pickneglogsoftmax": Case("bn b:n", optax.softmax_cross_entropy_with_integer_labels,
        lambda x, i: F.cross_entropy(x, i, reduction="none")),
    "hinge": Case("bn b:n", hinge,
        lambda x, i: F.multi_margin_loss(x, i, reduction="none") * x.shape[-1]),
    "hinge_dim": Case("bn n:b", lambda x, i: hinge(x.T, i)),
    "sparsemax_loss": Case("bn b:n", sparsemax_loss, None,
        lambda x, i: nn.sparsemax_loss(x, i[:, None])),
    "pairwise_rank_loss": Case("bn bn", lambda x, y: jax.nn.relu(1 - x + y),
        lambda x, y: F.margin_ranking_loss(x, y, torch.ones(1, 1), 1.0, reduction="none")),
    "poisson_loss": Case("bn bn:count", lambda x, y: jnp.exp(x) - y * x + lax.lgamma(y + 1.0),
        lambda x, y: F.poisson_nll_loss(x, y, reduction="none") + (y + 1.0).lgamma()),

    "sum_elems": same("bn", method("sum")),
    "sum_dim": same("bn", method("sum", 1), partial(nn.sum_dim, axis=1)),
    "sum_batches": same("bn", method("sum", 0)),
    "mean_elems": same("bn", method("mean")),
    "mean_dim": same("bn", method("mean", 1), partial(nn.mean_dim, axis=1)),
    "mean_batches": same("bn", method("mean", 0)),
    "moment_elems": same("bn", lambda x: (x**3).mean(), partial(nn.moment_elems, r=3)),
    "moment_dim": same("bn", lambda x: (x**3).mean(1), partial(nn.moment_dim, axis=1, r=3)),
    "moment_batches": same("bn", lambda x: (x**3).mean(0), partial(nn.moment_batches, r=3)),
    "std_elems": Case("bn", jnp.std, method("std", False)),
    "std_dim": Case("bn", method("std", 1), method("std", 1, False), partial(nn.std_dim, axis=1)),
    "std_batches": Case("bn", method("std", 0), method("std", 0, False)),
    "sum_rows": same("kmm", method("sum", -2)),
    "sum_cols": same("kmm", method("sum", -1)),
    "average_cols": same("kmm", method("mean", -1)),
    "max_dim": Case("bn", method("max", -1), lambda x: x.max(-1).values),
    "min_dim": Case("bn", method("min", -1), lambda x: x.min(-1).values),
    "logsumexp_dim": Case("bn", partial(jax.nn.logsumexp, axis=-1), method("logsumexp", -1)),
    "cumsum": same("bn", method("cumsum", -1)),

    "pick": Case("bn b:n", lambda x, i: picked(x, i)[:, 0],
        lambda x, i: x.gather(1, i[:, None])[:, 0]),
    "pick_range": same("bn", lambda x: x[:, 2:], lambda x: nn.pick_range(x, 2, x.shape[-1])),
    "pick_batch_elem": same("bn :b", lambda x, i: x[i]),
    "pick_batch_elems": Case("bn m:b", lambda x, i: x[i], lambda x, i: x.index_select(0, i)),
    "select_rows": Case("bn m:b", lambda x, i: x[i], lambda x, i: x.index_select(0, i)),
    "select_cols": Case("bn m:n", lambda x, i: x[:, i], lambda x, i: x.index_select(1, i)),
    "reshape": same("bn", method("reshape", -1), partial(nn.reshape, shape=(-1,))),
    "transpose": same("bn", lambda x: x.T),
    "concatenate": Case("bn bm", listed(jnp.hstack), lambda *xs: torch.cat(xs, 1),
        listed(nn.concatenate)),
    "concatenate_cols": Case("bn b", listed(jnp.column_stack), lambda *xs: torch.column_stack(xs),
        listed(nn.concatenate_cols)),
    "concatenate_to_batch": Case("bn mn", listed(jnp.vstack), lambda *xs: torch.cat(xs),
        listed(nn.concatenate_to_batch)),

    "conv2d": Case("khhk wwkk", convolved(("NHWC", "HWIO", "NHWC"), (1, 1)),
        lambda x, f: F.conv2d(x.permute(0, 3, 1, 2), f.permute(3, 2, 0, 1)).permute(0, 2, 3, 1)),
    "maxpooling2d": Case("khhk",
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
        partial(nn.maxpooling2d, ksize=(2, 2), stride=(2, 2))),
    "filter1d_narrow": Case("kmm mwk", convolved(("NCW", "IWO", "NCW"), (1,)),
        lambda x, f: F.conv1d(x, f.permute(2, 0, 1))),
    "kmax_pooling": Case("bn", kmax_pooling, lambda x: x.gather(1, x.topk(4).indices.sort().values),
        partial(nn.kmax_pooling, k=4)),
    "fold_rows": same("bn", lambda x: x.reshape(-1, 2, x.shape[-1]).sum(1)),
    "kmh_ngram": same("bn", lambda x: x[:, :-2] + x[:, 1:-1] + x[:, 2:],
        partial(nn.kmh_ngram, n=3)),
}
# fmt: on
