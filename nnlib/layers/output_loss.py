"""An output layer and its cross-entropy as one function, which never holds all the logits."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from cells.checks import Unmet, check_shape, describe, naming_errors
from cells.masking import zero_unless
from cells.precision import for_platform, matmul, operand_dtype, product, wide_dtype
from cells.quantized import dequantized, for_inference, holds_quantized
from cells.transforms.forward_mode import with_forward_mode
from cells.transforms.sharding import is_partitioned, vary_together
from nnlib.layers.layer import as_input, check_single
from nnlib.layers.linear import Linear
from nnlib.layers.padding import as_array, check_padding, live_steps
from nnlib.ops import pickneglogsoftmax
from nnlib.ops.numerics import nan_where

# The most rows whose logits exist at once. Each chunk also reads and writes the weight's gradient.
CHUNK_ROWS = {"cpu": 256, "accelerator": 2048}


@naming_errors
def linear_cross_entropy(
    linear: Linear, h: Float[ArrayLike, "*batch H"], labels: Any, *, mask: Any = None
) -> Float[Array, ""]:
    """The mean of `pickneglogsoftmax(linear(h), labels)` where `mask` is nonzero.

    It is 0 if that is nowhere. Elsewhere, `h` and `labels` may hold anything. The result is float32
    or wider. Logits are made some rows at a time, together with those rows' gradients.

    >>> head = Linear(weight=jnp.zeros((3, 4)), bias=jnp.zeros(4))
    >>> print(f"{linear_cross_entropy(head, jnp.ones((2, 3)), [1, -100], mask=[1, 0]):.4f}")
    1.3863
    """
    if not isinstance(linear, Linear):
        raise Unmet("an nn.Linear", describe(linear), TypeError)
    check_single(linear.weight, 2)
    (size, words), labels = linear.weight.shape, as_array(labels)
    h = as_input("h", h, size)
    check_shape("labels", labels, h.shape[:-1])
    if labels.size and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise Unmet("labels to be integers", describe(labels), TypeError)
    _, mask = check_padding(h.shape[:-1], None, mask)
    if isinstance(labels, np.ndarray) and not isinstance(mask, jax.Array):
        bad = ((labels < 0) | (labels >= words)) & (True if mask is None else mask != 0)
        if bad.any():
            raise Unmet(f"0 ≤ label < {words}", labels[bad][0], IndexError)
    return _mean_loss(linear, h, labels, mask)


@jax.jit
@jax.named_scope("linear_cross_entropy")
def _mean_loss(linear: Linear, h: Array, labels: Array, mask: Array | None) -> Array:
    if holds_quantized(linear):
        linear, h = for_inference((dequantized(linear), h))
    h, live = live_steps(h, None, mask)
    live = jnp.ones_like(labels, bool) if live is None else live
    wide, words = wide_dtype(h), linear.weight.shape[1]
    labels = jnp.where(live, labels.astype(int), 0)
    h = nan_where(((labels < 0) | (labels >= words))[..., None], zero_unless(live[..., None], h))
    bias = jnp.zeros(words, wide) if linear.bias is None else jnp.asarray(linear.bias, wide)
    weight = jnp.asarray(linear.weight, wide)
    given = vary_together((weight, bias, h, labels, live))
    # Chunks would cut across the shards of a batch, and need a known number of rows.
    if any(map(is_partitioned, given)) or jax.export.is_symbolic_dim(h.size) or h.size == 0:
        total = _total(h.dtype, *given)
    else:
        total = with_forward_mode(_with_gradient, _by_chunks)(*given)
    return total / jnp.maximum(live.sum(dtype=wide), 1)


def _total(
    dtype: np.dtype, weight: Array, bias: Array, h: Array, labels: Array, live: Array
) -> Array:
    logits = matmul(h, weight, dtype) + lax.broadcast_to_rank(bias, h.ndim)
    return _loss_of(logits, labels, live)


def _loss_of(logits: Array, labels: Array, live: Array) -> Array:
    return zero_unless(live, pickneglogsoftmax(logits, labels)).sum()


def _by_chunks(*given: Array) -> Array:
    def run(platform: str, weight: Array, bias: Array, *rows: Array) -> Array:
        dtype = operand_dtype(rows[0].dtype, platform)
        chunk = jax.checkpoint(partial(_total, dtype))
        return lax.map(lambda part: chunk(weight, bias, *part), _chunks(platform, *rows)).sum()

    return for_platform(run, *given)


def _forward(*given: Array) -> tuple[Array, PyTree]:
    """The loss is a scalar, so its gradients can be made at once, while the logits are at hand."""

    def run(platform: str, weight: Array, bias: Array, h: Array, *rest: Array) -> PyTree:
        dtype = operand_dtype(h.dtype, platform)

        def chunk(sums: PyTree, part: PyTree) -> tuple[PyTree, Array]:
            logits = matmul(part[0], weight, dtype) + bias[None]
            loss, d = jax.value_and_grad(_loss_of)(logits, *part[1:])
            more = loss, product("ri,ro->io", part[0], d, dtype), d.sum(0)
            return jax.tree.map(jnp.add, sums, more), product("ro,io->ri", d, weight, dtype)

        zeros = jnp.zeros_like(bias, shape=()), jnp.zeros_like(weight), jnp.zeros_like(bias)
        sums, d_h = lax.scan(chunk, zeros, _chunks(platform, h, *rest))
        return sums, lax.collapse(d_h, 0, 2)[: rest[0].size].reshape(h.shape)

    (loss, d_weight, d_bias), d_h = for_platform(run, *given)
    return loss, (d_weight, d_bias, d_h, given[2])


def _backward(saved: PyTree, d_loss: Array) -> PyTree:
    *gradients, h = saved
    d_weight, d_bias, d_h = (d_loss * each for each in gradients)
    return d_weight, d_bias, d_h.astype(h.dtype), None, None


_with_gradient = jax.custom_vjp(_by_chunks)
_with_gradient.defvjp(_forward, _backward)


def _chunks(platform: str, h: Array, labels: Array, live: Array) -> list[Array]:
    """Each as `[chunks, rows, ...]`. The rows that fill the last chunk are dead."""
    count = -(-labels.size // CHUNK_ROWS[platform])
    rows = -(-labels.size // count)

    def cut(x: Array, *rest: int) -> Array:
        padding = [(0, count * rows - labels.size)] + [(0, 0)] * len(rest)
        return jnp.pad(x.reshape(labels.size, *rest), padding).reshape(count, rows, *rest)

    return [cut(h, h.shape[-1]), cut(labels), cut(live)]
