"""The sum of an output layer's cross-entropies, and its gradients, some rows at a time."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from cells.backends.choice import cpu_kernel
from cells.backends.job import Target
from cells.masking import zero_unless
from cells.precision import matmul, operand_dtype, product
from cells.transforms.forward_mode import with_forward_mode
from cells.transforms.late_choice import for_target
from nnlib.ops import pickneglogsoftmax

# The most rows whose logits exist at once. Each chunk also reads and writes the weight's gradient.
CPU_ROWS, ACCELERATOR_ROWS = 256, 2048

Sums = tuple[Array, ...]  # The loss, and if wanted its gradients for the weight, the bias and `h`.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Dead rows hold zeros. The weight and the bias are float32 or wider."""

    weight: Float[Array, "H V"]
    bias: Float[Array, " V"]
    h: Float[Array, "*batch H"]
    labels: Int[Array, " *batch"]
    live: Bool[Array, " *batch"]
    smoothing: float = field(metadata={"static": True})


def whole(dtype: np.dtype, batch: Batch) -> Array:
    """With all the logits at once, from operands in `dtype`."""
    return _loss_of(_logits(dtype, batch), batch)


def by_chunks(batch: Batch) -> Array:
    return with_forward_mode(_with_gradient, _loss)(batch)


def plain_sums(platform: str, batch: Batch) -> Sums:
    """The loss is a scalar, so its gradients can be made at once, while the logits are at hand."""
    dtype = operand_dtype(batch.h.dtype, platform)

    def add_chunk(sums: PyTree, rows: PyTree) -> tuple[PyTree, Array]:
        chunk = replace(batch, **rows)
        loss, d = jax.value_and_grad(_loss_of)(_logits(dtype, chunk), chunk)
        more = loss, product("ri,ro->io", chunk.h, d, dtype), d.sum(0)
        return jax.tree.map(jnp.add, sums, more), product("ro,io->ri", d, batch.weight, dtype)

    zeros = jnp.zeros_like(batch.bias, shape=()), *map(jnp.zeros_like, (batch.weight, batch.bias))
    sums, d_h = lax.scan(add_chunk, zeros, _chunks(platform, batch))
    return *sums, lax.collapse(d_h, 0, 2)[: batch.labels.size].reshape(batch.h.shape)


def _plain_loss(platform: str, batch: Batch) -> Array:
    loss = jax.checkpoint(partial(whole, operand_dtype(batch.h.dtype, platform)))
    return lax.map(lambda rows: loss(replace(batch, **rows)), _chunks(platform, batch)).sum()


def _logits(dtype: np.dtype, batch: Batch) -> Array:
    return matmul(batch.h, batch.weight, dtype) + lax.broadcast_to_rank(batch.bias, batch.h.ndim)


def _loss_of(logits: Array, batch: Batch) -> Array:
    losses = pickneglogsoftmax(logits, batch.labels)
    if batch.smoothing:
        evenly = -jax.nn.log_softmax(logits).mean(-1)
        losses = (1 - batch.smoothing) * losses + batch.smoothing * evenly
    return zero_unless(batch.live, losses).sum()


def _sums(batch: Batch, *, gradients: bool) -> Sums:
    def run(target: Target, batch: Batch) -> Sums:
        is_float32 = batch.weight.dtype == jnp.float32
        if is_float32 and (kernel := cpu_kernel("linear_cross_entropy", target)):
            return kernel.run(*jax.tree.leaves(batch), batch.smoothing, gradients=gradients)
        if gradients:
            return plain_sums(target.platform, batch)
        return (_plain_loss(target.platform, batch),)

    shapes = [(), *gradients * [batch.weight.shape, batch.bias.shape, batch.h.shape]]
    like = tuple(jax.ShapeDtypeStruct(shape, batch.weight.dtype) for shape in shapes)
    return for_target(run, like, batch)


def _loss(batch: Batch) -> Array:
    return _sums(batch, gradients=False)[0]


def _forward(batch: Batch) -> tuple[Array, PyTree]:
    loss, *gradients = _sums(batch, gradients=True)
    no_gradients = jax.tree.map(lambda _: None, batch)
    return loss, (gradients, replace(no_gradients, h=batch.h))


def _backward(saved: PyTree, d_loss: Array) -> tuple[Batch]:
    gradients, like = saved
    d_weight, d_bias, d_h = (d_loss * each for each in gradients)
    return (replace(like, weight=d_weight, bias=d_bias, h=d_h.astype(like.h.dtype)),)


_with_gradient = jax.custom_vjp(_loss)
_with_gradient.defvjp(_forward, _backward)


def _chunks(platform: str, batch: Batch) -> dict[str, Array]:
    """The fields that have rows, as `[chunks, rows, ...]`. Dead rows fill the last chunk."""
    total = batch.labels.size
    count = -(-total // (CPU_ROWS if platform == "cpu" else ACCELERATOR_ROWS))
    rows = -(-total // count)

    def cut(x: Array) -> Array:
        rest = x.shape[batch.labels.ndim :]
        padding = [(0, count * rows - total)] + [(0, 0)] * len(rest)
        return jnp.pad(x.reshape(total, *rest), padding).reshape(count, rows, *rest)

    return {name: cut(getattr(batch, name)) for name in ("h", "labels", "live")}
