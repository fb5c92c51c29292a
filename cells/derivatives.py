"""Joining hand-written forward and backward passes into one function that JAX can transform."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad
from jaxtyping import Array

from cells.job import Gradients, Job, Result, Wanted
from cells.precision import matmul_precision


def differentiable(
    infer: Callable[[Job], Result],
    forward: Callable[[Job], tuple[Result, Any]],
    backward: Callable[..., Gradients],
    twin: Callable[[Job], Result],
) -> Callable[[Job], Result]:
    """`infer`, whose gradient is `backward(job, residuals, cotangents, wanted)` after `forward`.

    Higher derivatives go through `twin`, the same function under ordinary autodiff. The two
    passes are therefore free to use kernels and loops that JAX cannot differentiate. Plain JAX
    can ignore `wanted`, because XLA drops what nothing reads.
    """
    precision = partial(jax.default_matmul_precision, matmul_precision())

    def forward_rule(marked: Any) -> tuple[Result, Any]:
        job, perturbed = (jax.tree.map(attrgetter(name), marked) for name in ("value", "perturbed"))
        with precision():
            result, residuals = _forward_like(twin, forward)(job)
        return result, (job, residuals, Wanted(any(perturbed.weights), perturbed.x))

    def backward_rule(saved: Any, cotangents: Result) -> tuple[Job]:
        job, residuals, wanted = saved
        pull = _backward_like(twin, lambda *primals: backward(*primals, wanted))
        with precision():
            return (Job(*pull(job, residuals, jax.tree.map(_as_array, cotangents))),)

    run = jax.custom_vjp(lambda job: infer(job))
    run.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return run


def pull_back(run: Callable[[Job], Result], job: Job, cotangents: Result) -> Gradients:
    """The gradients of `run(job)`, which this computes again."""
    return jax.vjp(_of_arrays(run, job), job.split()[0])[1](cotangents)[0]


def _as_array(cotangent: Any) -> Array:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent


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
        return (result, residuals), (result_dot, jax.tree.map(zero_from_primal, residuals))

    return wrapped


def _backward_like(twin: Any, backward: Any) -> Any:
    wrapped = jax.custom_jvp(lambda *primals: backward(*primals))

    @wrapped.defjvp
    def tangents(primals: Any, dots: Any) -> Any:
        (job, _, cotangents), (job_dot, _, cotangents_dot) = primals, dots

        def pull(arrays: Gradients, cotangents: Result) -> Gradients:
            return pull_back(twin, Job(*arrays, *job.split()[1]), cotangents)

        _, dot = jax.jvp(pull, (job.split()[0], cotangents), (job_dot.split()[0], cotangents_dot))
        return wrapped(*primals), dot

    return wrapped
