"""Joining hand-written forward and backward passes into one function that JAX can transform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from cells.job import Gradients, Job, Result
from cells.precision import matmul_precision


def differentiable(
    infer: Callable[[Job], Result],
    forward: Callable[[Job], tuple[Result, Any]],
    backward: Callable[[Job, Any, Result], Gradients],
    twin: Callable[[Job], Result],
) -> Callable[[Job], Result]:
    """`infer`, whose gradient is `backward(job, residuals, cotangents)` after `forward(job)`.

    Higher derivatives go through `twin`, the same function under ordinary autodiff. The two
    passes are therefore free to use kernels and loops that JAX cannot differentiate.
    """
    forward, backward = _forward_like(twin, forward), _backward_like(twin, backward)
    precision = partial(jax.default_matmul_precision, matmul_precision())

    def forward_rule(job: Job) -> tuple[Result, Any]:
        with precision():
            result, residuals = forward(job)
        return result, (job, residuals)

    def backward_rule(saved: Any, cotangents: Result) -> tuple[Job]:
        with precision():
            return (Job(*backward(*saved, cotangents)),)

    run = jax.custom_vjp(lambda job: infer(job))
    run.defvjp(forward_rule, backward_rule)
    return run


def _of_arrays(twin: Callable[[Job], Result], job: Job) -> Callable[[Gradients], Result]:
    """`twin` as a function of just the fields that have gradients."""
    return lambda arrays: twin(Job(*arrays, *job.split()[1]))


def _forward_like(twin: Any, forward: Any) -> Any:
    wrapped = jax.custom_jvp(lambda job: forward(job))

    @wrapped.defjvp
    def tangents(primals: Any, dots: Any) -> Any:
        (job,), (job_dot,) = primals, dots
        result, residuals = wrapped(job)
        _, result_dot = jax.jvp(_of_arrays(twin, job), job.split()[:1], job_dot.split()[:1])
        # The backward pass's own rule starts again from the job, so residuals need no tangents.
        return (result, residuals), (result_dot, jax.tree.map(jnp.zeros_like, residuals))

    return wrapped


def _backward_like(twin: Any, backward: Any) -> Any:
    wrapped = jax.custom_jvp(lambda *primals: backward(*primals))

    @wrapped.defjvp
    def tangents(primals: Any, dots: Any) -> Any:
        (job, _, cotangents), (job_dot, _, cotangents_dot) = primals, dots

        def pull(arrays: Gradients, cotangents: Result) -> Gradients:
            return jax.vjp(_of_arrays(twin, job), arrays)[1](cotangents)[0]

        _, dot = jax.jvp(pull, (job.split()[0], cotangents), (job_dot.split()[0], cotangents_dot))
        return wrapped(*primals), dot

    return wrapped
