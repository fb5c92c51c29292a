"""Convolution and pooling. Filters are never flipped and have no batch axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Num

from cells.checks import Unmet, check_count
from nnlib.ops import checks
from nnlib.ops.dispatch import operator
from nnlib.ops.numerics import keeping_nan, larger, with_gradient


def _check_pair(name: str, pair: Sequence[int]) -> checks.Shape:
    sizes = checks.check_sizes(name, pair, least=1)
    if len(sizes) != 2:
        raise Unmet(f"{name} to be a pair (height, width)", pair)
    return sizes


def _padding(x: Array, window: checks.Shape, is_valid: bool) -> str:
    if is_valid and (window[0] > x.shape[-3] or window[1] > x.shape[-2]):
        needed = f"a window within the height and width of x {x.shape} when is_valid"
        raise Unmet(needed, window)
    return "VALID" if is_valid else "SAME"


def _correlate(
    x: Array, f: Array, stride: checks.Shape, padding: str, layout: tuple[str, str, str]
) -> Array:
    """XLA's convolution, for any number of batch axes."""
    batch, core = x.shape[: 1 - f.ndim], x.shape[1 - f.ndim :]
    flat = x.reshape(math.prod(batch), *core)
    if padding == "SAME" and any(map(jax.export.is_symbolic_dim, core)):
        # A convolution's own padding must be a number.
        spare = lax.padtype_to_pads(core[:-1], f.shape[:-2], stride, padding)
        flat, padding = jnp.pad(flat, [(0, 0), *spare, (0, 0)]), "VALID"
    result = lax.conv_general_dilated(flat, f, stride, padding, dimension_numbers=layout)
    return result.reshape(batch + result.shape[1:])


@operator("promoted")
def conv2d(
    x: Float[Array, "*#batch H W Cin"],
    f: Float[Array, "Hf Wf Cin Cout"],
    b: Float[Array, " Cout"] | None = None,
    *,
    stride: Sequence[int] = (1, 1),
    is_valid: bool = True,
) -> Float[Array, "*batch Hout Wout Cout"]:
    """Cross-correlation plus `b`. Unless `is_valid`, zeros pad each axis to give `⌈H/s⌉` outputs.

    >>> print(nn.conv2d(jnp.ones((1, 3, 1)), jnp.ones((1, 2, 1, 1)), is_valid=False).ravel())
    [2. 2. 1.]
    """
    padding = _padding(x, _check_pair("the filter's size", f.shape[:2]), is_valid)
    result = _correlate(x, f, _check_pair("stride", stride), padding, ("NHWC", "HWIO", "NHWC"))
    return result if b is None else result + b


@operator("promoted")
def maxpooling2d(
    x: Float[Array, "*#batch H W C"],
    ksize: Sequence[int],
    stride: Sequence[int],
    is_valid: bool = True,
) -> Float[Array, "*batch Hout Wout C"]:
    """Each window's maximum. Padding never wins, and a tie sends the gradient to the first entry.

    `ksize` and `stride` are pairs (height, width). Unless `is_valid`, each axis is padded to give
    `⌈H/s⌉` outputs.

    >>> print(nn.maxpooling2d(jnp.arange(8.0).reshape(2, 4, 1), (2, 2), (2, 2)).ravel())
    [5. 7.]
    """
    ksize, stride = _check_pair("ksize", ksize), _check_pair("stride", stride)
    padding, batch = _padding(x, ksize, is_valid), (1,) * (x.ndim - 3)

    def pool(x: Array, start: float = -jnp.inf, combine: Any = lax.max) -> Array:
        window, strides = (*batch, *ksize, 1), (*batch, *stride, 1)
        return lax.reduce_window(x, start, combine, window, strides, padding)

    pooled = pool(x)
    if not is_valid:
        # The padding is −inf, and would take the gradient from an entry that is −inf too.
        above_padding = with_gradient(larger(x, jnp.finfo(x.dtype).min), x, 1)
        pooled = with_gradient(pooled, pool(above_padding), 1)
    return keeping_nan(pooled, x, lambda x: pool(x, 0.0, lax.add))


@operator("promoted")
def filter1d_narrow(
    x: Float[Array, "*#batch r c"], f: Float[Array, "r w ..."]
) -> Float[Array, "*batch k c-w+1"]:
    """`out[q, t] = Σij x[i, t + j]·f[i, j, q]` for `f [r, w, k]`. `f [r, w]` means `k = 1`.

    >>> print(nn.filter1d_narrow(jnp.array([[1.0, 2.0, 4.0]]), jnp.array([[-1.0, 1.0]])))
    [[1. 2.]]
    """
    f = f[..., None] if f.ndim == 2 else f
    checks.check_shapes([("f", f.shape, "r w k")])
    check_count("the filter's width", f.shape[1], 1, x.shape[-1])
    return _correlate(x, f, (1,), "VALID", ("NCW", "IWO", "NCW"))


@operator("promoted")
def kmax_pooling(x: Num[Array, "..."], k: int, axis: int = -1) -> Num[Array, "..."]:
    """The `k` largest entries along `axis`, in their original order. Earlier equals are kept.

    >>> print(nn.kmax_pooling(jnp.array([1.0, 1.0, 5.0, 0.0]), 2))
    [1. 5.]
    """
    check_count("k", k, 1, x.shape[checks.check_axis(axis, x.shape)])
    x = jnp.moveaxis(x, axis, -1)
    # top_k orders by sign bit too, which would split equal zeros and hide a negative NaN.
    keys = lax.stop_gradient(jnp.where(x < 0, x, jnp.abs(x)))
    kept = jnp.sort(lax.top_k(keys, k)[1], stable=False)
    return jnp.moveaxis(jnp.take_along_axis(x, kept, -1, mode="promise_in_bounds"), -1, axis)


@operator()
def fold_rows(x: Num[Array, "*#batch r c"], nrows: int = 2) -> Num[Array, "*batch r//nrows c"]:
    """Add each run of `nrows` adjacent rows.

    >>> print(nn.fold_rows(jnp.array([[1.0], [2.0], [3.0], [4.0]])).ravel())
    [3. 7.]
    """
    check_count("nrows", nrows)
    *batch, rows, columns = x.shape
    if rows % nrows:
        raise Unmet(f"nrows to divide the {rows} rows of x {x.shape}", nrows)
    return jnp.sum(x.reshape(*batch, rows // nrows, nrows, columns), -2)


@operator()
def kmh_ngram(x: Num[Array, "*#batch r c"], n: int) -> Num[Array, "*batch r c-n+1"]:
    """Column `t` is the sum of columns `t..t+n-1`.

    >>> print(nn.kmh_ngram(jnp.array([[1.0, 2.0, 4.0]]), 2))
    [[3. 6.]]
    """
    check_count("n", n, 1, x.shape[-1])
    return _window_sums(x, n)


def _window_sums(x: Array, n: int) -> Array:
    """By doubling: log n passes, and none of the cancellation of a difference of running sums."""
    if n == 1:
        return x
    half, count = n // 2, x.shape[-1] - n + 1
    halves = _window_sums(x, half)
    total = halves[..., :count] + halves[..., half : half + count]
    return total + x[..., n - 1 :] if n % 2 else total
