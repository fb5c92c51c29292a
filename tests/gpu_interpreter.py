"""Running the Ampere kernels themselves on a CPU, in Pallas's interpreter.

Memory that was never written reads as NaN, and an index out of bounds raises. The interpreter takes
a warpgroup for one thread and ignores layouts, and its tanh is exact.
"""

import contextlib
import io
import logging
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp

from cells.backends.job import Target
from cells.jaxprs import interpret
from cells.transforms.batching import over_members


class Race(AssertionError):
    pass


def interpreted(function, *arguments):
    """`function(*arguments)`, as if on an Ampere GPU. Raises `Race` if a kernel has one."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # Raising inside a kernel would leave the interpreter unusable. Before JAX 0.12 it only prints.
    printing = {} if jax.__version_info__ < (0, 12) else {"on_race": "warn"}
    settings = plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan", **printing)
    with (
        jax.default_matmul_precision(None),
        plgpu.force_gpu_interpret_mode(settings),
        mock.patch.object(plgpu, "mma", _mma),
        contextlib.redirect_stdout(io.StringIO()) as report,
        mock.patch.object(logging.root, "handlers", [logging.StreamHandler(report)]),
    ):
        results = jax.block_until_ready(jax.jit(partial(_with_kernels, function))(*arguments))
        jax.effects_barrier()
    if "RACE DETECTED" in report.getvalue():
        raise Race(report.getvalue()[:1000])
    return results


def _mma(accumulator, a, b):
    """The one operation that the interpreter lacks."""
    return accumulator + jnp.dot(a, b, preferred_element_type=jnp.float32)


def _with_kernels(function, *arguments):
    """Run each pass while tracing. The interpreter has effects, which lowering cannot add."""

    def apply(equation, operands):
        primitive, parameters = equation.primitive, equation.params
        if primitive.name == "recurrence":
            plan, given = parameters["plan"], jax.tree.unflatten(parameters["tree"], operands)
            run = partial(plan.run, Target("cuda"), False)
            return jax.tree.leaves(over_members(run, plan.depth, *given))
        results = primitive.bind(*operands, **parameters)
        return results if primitive.multiple_results else [results]

    traced, types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    inputs = [*traced.consts, *jax.tree.leaves(arguments)]
    results = interpret(traced.jaxpr, inputs, lambda constant: constant, apply)
    return jax.tree.unflatten(jax.tree.structure(types), results)
