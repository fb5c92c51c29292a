"""An output layer and its cross-entropy as one function, which never holds all the logits."""

from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from cells.checks import Unmet, check_shape, describe, naming_errors
from cells.masking import zero_unless
from cells.precision import wide_dtype
from cells.quantized import dequantized, for_inference, holds_quantized
from cells.transforms.sharding import batch_parallel, is_partitioned, vary_together
from nnlib.layers import cross_entropy
from nnlib.layers.cross_entropy import Batch
from nnlib.layers.layer import as_input, check_single
from nnlib.layers.linear import Linear
from nnlib.layers.padding import as_labels, check_padding, live_steps
from nnlib.ops.numerics import nan_where


@naming_errors
def linear_cross_entropy(
    linear: Linear,
    h: Float[ArrayLike, "*batch H"],
    labels: Any,
    *,
    mask: Any = None,
    label_smoothing: float = 0.0,
) -> Float[Array, ""]:
    """The mean of `pickneglogsoftmax(linear(h), labels)` where `mask` is nonzero.

    It is 0 if the mask is all zero. Masked positions of `h` and `labels` may hold anything.
    `label_smoothing` spreads that share of each target evenly over all words. The result is float32
    or wider. Logits are made some rows at a time, together with those rows' gradients.

    >>> head = Linear(weight=jnp.zeros((3, 4)), bias=jnp.zeros(4))
    >>> print(f"{linear_cross_entropy(head, jnp.ones((2, 3)), [1, -100], mask=[1, 0]):.4f}")
    1.3863
    """
    if not isinstance(linear, Linear):
        raise Unmet("an nn.Linear", describe(linear), TypeError)
    check_single(linear.weight, 2)
    size, words = linear.weight.shape
    h = as_input("h", h, size)
    _, mask = check_padding(h.shape[:-1], None, mask)
    labels = as_labels(labels, h.shape[:-1], words, None, mask)
    if not isinstance(label_smoothing, Real):
        raise Unmet("label_smoothing to be a Python number", describe(label_smoothing), TypeError)
    if not 0 <= label_smoothing <= 1:
        raise Unmet("0 ≤ label_smoothing ≤ 1", label_smoothing)
    return _mean_loss(linear, h, labels, mask, float(label_smoothing))


@partial(jax.jit, static_argnums=4)
@jax.named_scope("linear_cross_entropy")
def _mean_loss(
    linear: Linear, h: Array, labels: Array, mask: Array | None, smoothing: float
) -> Array:
    if holds_quantized(linear):
        linear, h = for_inference((dequantized(linear), h))
    h, live = live_steps(h, None, mask)
    live = jnp.ones_like(labels, bool) if live is None else live
    wide, words = wide_dtype(h), linear.weight.shape[1]
    labels = jnp.where(live, labels.astype(int), 0)
    h = nan_where(((labels < 0) | (labels >= words))[..., None], zero_unless(live[..., None], h))
    bias = jnp.zeros(words, wide) if linear.bias is None else jnp.asarray(linear.bias, wide)
    check_shape("a bias", bias, (words,))
    batch = vary_together(Batch(jnp.asarray(linear.weight, wide), bias, h, labels, live, smoothing))
    # Chunks would cut across the shards of a batch, and need a known number of rows.
    arrays = jax.tree.leaves(batch)
    if any(map(is_partitioned, arrays)) or jax.export.is_symbolic_dim(h.size) or h.size == 0:
        whole = batch_parallel(lambda batch: (None, cross_entropy.whole(h.dtype, batch)), h, 0, 0)
        _, total = whole(batch)
    else:
        total = cross_entropy.by_chunks(batch)
    return total / jnp.maximum(live.sum(dtype=wide), 1)
