"""The two recurrences that are linear in their state, as functions of arrays."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Inexact

from cells.checks import Unmet, as_floating, check_shape, describe, naming_errors, refuse_tuple
from cells.linear import attention, diagonal
from cells.linear.chunk import Steps
from cells.linear.scans import Diagonal
from cells.precision import wide_dtype
from nnlib.layers.padding import ArrayOrList, as_array
from nnlib.layers.sequences import Flags, Padding, as_padding, as_state, over_rows, step_flags


@naming_errors
def linear_recurrence(
    a: ArrayLike,
    b: Inexact[ArrayLike, "*B T H"],
    state: Inexact[ArrayLike, "*B H"] | None = None,
    *,
    lengths: ArrayOrList = None,
    mask: ArrayOrList = None,
    reset: ArrayOrList = None,
    reverse: bool = False,
) -> tuple[Inexact[Array, "*B T H"], Inexact[Array, "*B H"]]:
    """`h[t] = a[t] * h[t-1] + b[t]`, from `state` or zero. Returns every `h`, and the last.

    `a` broadcasts against `b`, and either may be complex. `h` has the precision of `b`, and the
    state is float32 or wider.

    Args:
        lengths: `[B]`, in 0..T. Later steps are dead: they keep the state and output zero.
        mask: `[B, T]`, nonzero at live steps, in place of `lengths`.
        reset: `[B, T]`, nonzero at each step that starts again from zero.
        reverse: Run from the last live step to the first.

    >>> h, last = linear_recurrence(0.5, jnp.ones((4, 1)), mask=[1, 1, 0, 1])
    >>> print(h.ravel(), last)
    [1.   1.5  0.   1.75] [1.75]
    """
    refuse_tuple("b", b)
    a, b = jnp.asarray(a), jnp.asarray(b)
    if not jnp.issubdtype(b.dtype, jnp.inexact):
        raise Unmet("b to be floating or complex", describe(b), TypeError)
    if b.ndim < 2:
        raise Unmet("b of shape [..., T, H]", describe(b))
    sizes = zip(a.shape[::-1], b.shape[::-1], strict=False)
    if a.ndim > b.ndim or any(size not in (1, needed) for size, needed in sizes):
        raise Unmet(f"a to broadcast to b's shape {list(b.shape)}", describe(a))
    padding = as_padding(b.shape[:-1], lengths, mask, reset)
    return _recurrence(a, b, as_array(state), padding, bool(reverse))


@partial(jax.jit, static_argnums=4)
@jax.named_scope("linear_recurrence")
def _recurrence(
    a: Array, b: Array, state: Array | None, padding: Padding, reverse: bool
) -> tuple[Array, Array]:
    batch, width = b.shape[:-2], b.shape[-1]
    dtype = wide_dtype(b, jnp.complex64 if jnp.iscomplexobj(a) else jnp.float32)
    state = as_state(state, jnp.zeros(width, dtype), batch)
    # A factor that is the same at every step is not repeated.
    a = jnp.broadcast_to(a.astype(state.dtype), (*batch, a.shape[-2] if a.ndim > 1 else 1, width))

    def run(b: Array, state: Array, live: Flags, reset: Flags, a: Array) -> tuple[Array, Array]:
        live, carries_state = step_flags(live, reset, 3, reverse)
        job = Diagonal(a, state, live, carries_state, reverse)
        h, last = diagonal.run(job, b.astype(state.dtype))
        return h.astype(dtype if jnp.iscomplexobj(h) else b.dtype), last

    return over_rows(run, batch, b, state, padding, a)


@naming_errors
def linear_attention(
    q: Float[ArrayLike, "*B T heads K"],
    k: Float[ArrayLike, "*B T heads K"],
    v: Float[ArrayLike, "*B T heads V"],
    state: Float[ArrayLike, "*B heads K V"] | None = None,
    *,
    log_decay: Float[ArrayLike, "*B T heads"] | Float[ArrayLike, "*B T heads K"] | None = None,
    beta: Float[ArrayLike, "*B T heads"] | None = None,
    lengths: ArrayOrList = None,
    mask: ArrayOrList = None,
    reset: ArrayOrList = None,
) -> tuple[Float[Array, "*B T heads V"], Float[Array, "*B heads K V"]]:
    """Attention without a softmax: a matrix `S` for each head. Returns every `y`, and the last `S`.

        S = exp(log_decay[t]) * S
        S += k[t] ⊗ v[t]                            without beta
        S += k[t] ⊗ beta[t] * (v[t] - k[t] @ S)     with it: the delta rule
        y[t] = q[t] @ S

    Nothing is scaled or normalised. `y` has the dtype of `v`, and the state is float32 or wider.

    Args:
        state: The first `S`; by default zero.
        log_decay: One for each head, or for each key. It may be -inf, and None is no decay.
        lengths: `[B]`, in 0..T. Later steps are dead: they keep the state and output zero.
        mask: `[B, T]`, nonzero at live steps, in place of `lengths`.
        reset: `[B, T]`, nonzero at each step that starts again from zero.

    >>> k, v = jnp.ones((3, 1, 1)), jnp.array([1.0, 2.0, 4.0]).reshape(3, 1, 1)
    >>> print(linear_attention(k, k, v)[0].ravel())
    [1. 3. 7.]
    >>> print(linear_attention(k, k, v, beta=jnp.ones((3, 1)))[0].ravel())
    [1. 2. 4.]
    """
    q, k, v = map(as_floating, "qkv", (q, k, v))
    if q.ndim < 3:
        raise Unmet("q of shape [..., T, heads, K]", describe(q))
    check_shape("k", k, q.shape)
    check_shape("v", v, q.shape[:-1] + (v.shape[-1:] or (1,)))
    if log_decay is not None:
        log_decay = as_floating("log_decay", log_decay)
        if log_decay.shape not in (q.shape[:-1], q.shape):
            shapes = f"{list(q.shape[:-1])} or {list(q.shape)}"
            raise Unmet(f"log_decay of shape {shapes}", describe(log_decay))
    if beta is not None:
        beta = as_floating("beta", beta)
        check_shape("beta", beta, q.shape[:-1])
    padding = as_padding(q.shape[:-2], lengths, mask, reset)
    return _attention(Steps(q, k, v, log_decay, beta), as_array(state), padding)


@jax.jit
@jax.named_scope("linear_attention")
def _attention(steps: Steps, state: Array | None, padding: Padding) -> tuple[Array, Array]:
    q, k, v = steps[:3]
    batch = q.shape[:-3]
    state = as_state(state, jnp.zeros((*q.shape[-2:], v.shape[-1]), wide_dtype(q, k, v)), batch)
    steps = jax.tree.map(lambda x: x if x.ndim == q.ndim else x[..., None], steps)

    def run(v: Array, state: Array, live: Flags, reset: Flags, steps: Steps) -> tuple[Array, Array]:
        return attention.run(steps._replace(v=v), state, *step_flags(live, reset, 4))

    return over_rows(run, batch, v, state, padding, steps)
