"""Linear algebra. Matrix products stay in half precision when given it, as accelerators like."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Num

from cells.checks import Unmet
from cells.precision import numpy_promotion
from nnlib.ops.checks import check_shapes
from nnlib.ops.dispatch import operator
from nnlib.ops.indexing import positions

Vector = Float[Array, "*#batch n"]


@operator("promoted")
def matmul(x: Num[Array, "... _"], y: Num[Array, "... _"]) -> Num[Array, "..."]:
    """`[..., r, k]` times `[..., k, c]`. A rank-1 operand is treated as NumPy treats it.

    >>> print(nn.matmul(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1.0, 1.0])))
    [3. 7.]
    """
    left = "*#batch r k" if x.ndim > 1 else "k"
    right = "*#batch k c" if y.ndim > 1 else "k"
    check_shapes([("x", x.shape, left), ("y", y.shape, right)])
    return jnp.matmul(x, y)


@operator("promoted")
def affine_transform(xs: Sequence[Float[Array, "..."]]) -> Float[Array, "*batch r"]:
    """`b + Σ Wi·xi` for `xs = [b, W1, x1, W2, x2, ...]`.

    `b` is `[..., r]`, and each pair is `[..., r, k]` and `[..., k]` with a `k` of its own.

    >>> print(nn.affine_transform([jnp.array([0.5]), jnp.array([[1.0, 2.0]]), jnp.ones(2)]))
    [3.5]
    """
    if len(xs) % 2 == 0:
        raise Unmet("xs = [b, W1, x1, ...] of odd length", f"{len(xs)} arrays")
    pairs = range(1, len(xs) // 2 + 1)
    patterns = ["r", *(core for i in pairs for core in (f"r k{i}", f"k{i}"))]
    check_shapes((f"xs[{i}]", x.shape, f"*#batch {patterns[i]}") for i, x in enumerate(xs))
    return sum((jnp.einsum("...k,...rk->...r", xs[2 * i], xs[2 * i - 1]) for i in pairs), xs[0])


@operator()
def colwise_add(
    x: Num[Array, "*#batch r c"], bias: Num[Array, "*#batch r"]
) -> Num[Array, "*batch r c"]:
    """`x[i, j] + bias[i]`.

    >>> print(nn.colwise_add(jnp.zeros((2, 2)), jnp.array([1.0, 2.0])).tolist())
    [[1.0, 1.0], [2.0, 2.0]]
    """
    return x + bias[..., None]


def _inner(core: str, x: Array, y: Array) -> Array:
    if x.shape == y.shape:
        return jnp.sum(x * y, range(-len(core), 0))
    # Between broadcast batches this is a matrix product, which never stores all the terms.
    return jnp.einsum(f"...{core},...{core}->...", x, y, precision="highest")


@operator()
def dot_product(x: Vector, y: Vector) -> Float[Array, "*batch"]:
    """`Σ x·y`.

    >>> print(nn.dot_product(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    11.0
    """
    return _inner("n", x, y)


@operator()
def trace_of_product(
    x: Float[Array, "*#batch r c"], y: Float[Array, "*#batch r c"]
) -> Float[Array, "*batch"]:
    """`tr(x·yᵀ) = Σ x[i, j]·y[i, j]`: note the transpose.

    >>> print(nn.trace_of_product(jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]])))
    11.0
    """
    return _inner("rc", x, y)


@operator()
def inverse(x: Float[Array, "*#batch n n"]) -> Float[Array, "*batch n n"]:
    """The matrix inverse. A singular matrix gives NaN or ±inf.

    >>> print(nn.inverse(jnp.array([[2.0, 2.0], [0.0, 4.0]])).tolist())
    [[0.5, -0.25], [0.0, 0.25]]
    """
    return jnp.linalg.inv(x)


@operator()
def logdet(x: Float[Array, "*#batch n n"]) -> Float[Array, "*batch"]:
    """`ln det x`, without forming the determinant: −inf if it is 0, and NaN if it is negative.

    >>> print(f"{nn.logdet(1e4 * jnp.eye(12)):.2f}")
    110.52
    """
    return _logdet(x)


@jax.custom_jvp
def _logdet(x: Array) -> Array:
    # Not slogdet: for a 2 x 2 matrix it forms the determinant, which can overflow or underflow.
    factors, swaps, _ = lax.linalg.lu(x)
    pivots = jnp.diagonal(factors, axis1=-2, axis2=-1)
    flips = jnp.sum((pivots < 0) ^ (swaps != positions(swaps, -1)), -1)
    logarithm = jnp.where(flips % 2 == 1, jnp.nan, jnp.log(jnp.abs(pivots)).sum(-1))
    return jnp.where((pivots == 0).any(-1), -jnp.inf, logarithm)


@_logdet.defjvp
@numpy_promotion()
def _logdet_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return _logdet(x), jnp.sum(jnp.linalg.inv(x).mT * dx, (-2, -1))


@operator("promoted")
def contract3d_1d(
    x: Float[Array, "*#batch i j k"],
    y: Float[Array, "*#batch k"],
    b: Float[Array, "*#batch i j"] | None = None,
) -> Float[Array, "*batch i j"]:
    """`Σk x[i, j, k]·y[k] + b[i, j]`.

    >>> print(nn.contract3d_1d(jnp.ones((1, 2, 3)), jnp.array([1.0, 2.0, 3.0])))
    [[6. 6.]]
    """
    product = jnp.einsum("...ijk,...k->...ij", x, y)
    return product if b is None else product + b


@operator()
def contract3d_1d_1d(
    x: Float[Array, "*#batch i j k"],
    y: Float[Array, "*#batch k"],
    z: Float[Array, "*#batch j"],
    b: Float[Array, "*#batch i"] | None = None,
) -> Float[Array, "*batch i"]:
    """`Σjk x[i, j, k]·y[k]·z[j] + b[i]`: `y` meets the last axis.

    >>> print(nn.contract3d_1d_1d(jnp.ones((1, 2, 3)), jnp.arange(3.0), jnp.array([1.0, 4.0])))
    [15.]
    """
    product = jnp.einsum("...ijk,...k,...j->...i", x, y, z)
    return product if b is None else product + b


def _circular(u: Array, v: Array, *, correlate: bool) -> Array:
    if not u.size or not v.size:
        return u * v
    spectrum = jnp.fft.rfft(u)
    return jnp.fft.irfft(
        (spectrum.conj() if correlate else spectrum) * jnp.fft.rfft(v), u.shape[-1]
    )


@operator()
def circ_conv(u: Vector, v: Vector) -> Float[Array, "*batch n"]:
    """Circular convolution, `out[k] = Σi u[i]·v[(k − i) mod n]`, by Fourier transform.

    >>> print(nn.circ_conv(jnp.array([0.0, 1.0, 0.0]), jnp.array([1.0, 2.0, 3.0])).round())
    [3. 1. 2.]
    """
    return _circular(u, v, correlate=False)


@operator()
def circ_corr(u: Vector, v: Vector) -> Float[Array, "*batch n"]:
    """Circular correlation, `out[k] = Σi u[i]·v[(k + i) mod n]`, by Fourier transform.

    >>> print(nn.circ_corr(jnp.array([0.0, 1.0, 0.0]), jnp.array([1.0, 2.0, 3.0])).round())
    [2. 3. 1.]
    """
    return _circular(u, v, correlate=True)
