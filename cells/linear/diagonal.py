"""The diagonal recurrence under JAX's transformations, and the choice of its code."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells.backends.choice import cpu_kernel
from cells.backends.job import Target
from cells.linear import scans
from cells.linear.scans import Diagonal, Result
from cells.transforms.forward_mode import with_forward_mode
from cells.transforms.late_choice import for_target
from cells.transforms.sharding import vary_together


def run(job: Diagonal, b: Array) -> Result:
    """Every `h`, zero at dead steps, and the last."""
    if 0 in b.shape:
        return b, job.state
    return with_forward_mode(_with_gradient, _forward)(*vary_together((job, b)))


def _pass(name: str, target: Target, job: Diagonal, *rest: PyTree) -> PyTree:
    is_single_precision = job.a.dtype in (jnp.float32, jnp.complex64)
    if is_single_precision and (kernel := cpu_kernel("linear_recurrence", target)):
        return getattr(kernel, name)(job, *rest)
    plain: Callable[..., PyTree] = getattr(scans, name)
    return plain(target.platform, job, *rest)


def _forward(job: Diagonal, b: Array) -> Result:
    return for_target(partial(_pass, "forward"), (b, job.state), job, b)


def _forward_rule(job: Diagonal, b: Array) -> tuple[Result, tuple[Diagonal, Array]]:
    h, last = _forward(job, b)
    return (h, last), (job, h)


def _backward_rule(saved: tuple[Diagonal, Array], cotangents: Result) -> tuple[Diagonal, Array]:
    job, h = saved
    like = job.a, h, job.state
    d_a, d_b, d_state = for_target(partial(_pass, "backward"), like, job, h, cotangents)
    return replace(job, a=d_a, state=d_state, live=None, carries_state=None), d_b


_with_gradient = jax.custom_vjp(_forward)
_with_gradient.defvjp(_forward_rule, _backward_rule)
