"""What a child process does: find the devices, and try one kernel on one of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from cells.backends.choice import KERNELS, Unsupported
from cells.backends.job import Target
from cells.backends.native import FUNCTIONS
from cells.backends.records import Timing, device_models
from nnlib.check.cases import LAYERS, SETTINGS, Case
from nnlib.check.functions import call_and_expected
from nnlib.check.timing import seconds_a_call

RUNS = 10  # A race may spoil only some.


class Device(NamedTuple):
    platform: str
    number: int  # Among this process's devices of the platform.
    model: str


class Outcome(NamedTuple):
    unsupported_reason: str | None = None  # Why the kernel does not run the case.
    error: float = 0.0  # The largest among values and gradients: relative, in norm.
    timing: Timing | None = None


def find_devices() -> Iterator[Device]:
    """One of each model, on the platforms that have kernels."""
    for platform in KERNELS:
        try:
            devices = jax.local_devices(backend=platform)
        except RuntimeError:
            continue
        models = [device_models(Target(platform, (device,)))[0] for device in devices]
        yield from (Device(platform, models.index(model), model) for model in dict.fromkeys(models))


def try_kernel(kernel: str, device: Device, cases: Sequence[Case]) -> Iterator[Outcome]:
    # A record speaks of JAX's default settings, whatever the environment says.
    jax.config.update("jax_default_matmul_precision", None)
    jax.config.update("jax_enable_x64", False)
    with jax.default_device(jax.local_devices(backend=device.platform)[device.number]):
        for case in cases:
            try:
                yield _try_case(kernel, case)
            except Unsupported as error:
                yield Outcome(unsupported_reason=error.args[1])


def tolerance(case: Case, platform: str) -> float:
    """A few roundings: to bfloat16's 8 bits, the 11 of float16 and a GPU's TF32, or to 24."""
    if case.dtype == "bfloat16":
        return 2e-2
    return 1e-4 if (case.dtype, platform) == ("float32", "cpu") else 5e-3


def _try_case(kernel: str, case: Case) -> Outcome:
    if case.cell in FUNCTIONS:
        return Outcome(error=_largest_error(*call_and_expected(case)))
    layer, x, state, options = arguments = jax.device_put(_draw(case))

    def run(backend: str) -> PyTree:
        return jax.block_until_ready(_with_gradients(backend, not case.timed, *arguments))

    run(kernel)
    with jax.default_matmul_precision("highest"):
        wide = x.astype(jnp.float32)
        expected = _with_gradients("reference", not case.timed, layer, wide, state, options)
    error = _largest_error(partial(run, kernel), expected)
    if not case.timed:
        return Outcome(error=error)
    seconds = seconds_a_call(partial(run, kernel), partial(run, "xla"))
    return Outcome(error=error, timing=Timing(*case[:5], *seconds))


@partial(jax.jit, static_argnums=(0, 1))
def _with_gradients(
    backend: str, also_inference: bool, layer: PyTree, x: Array, state: PyTree, options: PyTree
) -> PyTree:
    """The results and all gradients. Inference, which saves nothing, is another kernel."""

    def call(layer: PyTree, x: Array, state: PyTree) -> PyTree:
        return layer(x, state, backend=backend, **options)

    result, pull = jax.vjp(call, layer, x, state)
    gradients = pull(jax.tree.map(lambda part: 1 + part, result))
    return result, gradients, call(layer, x, state) if also_inference else None


def _largest_error(run: Callable[[], PyTree], expected: PyTree) -> float:
    errors = [jax.tree.map(_relative_error, run(), expected) for _ in range(RUNS)]
    return float(np.max(jax.tree.leaves(errors)))


def _relative_error(actual: Array, expected: Array) -> float:
    a, b = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.sqrt(np.square(a - b).sum() / (np.square(b).sum() + 1e-60)))


def _draw(case: Case) -> PyTree:
    rng, shape = np.random.default_rng(0), (case.batch, case.steps)

    def normal(types: PyTree, scale: float = 1.0) -> PyTree:
        return jax.tree.map(lambda a: scale * rng.standard_normal(a.shape, np.float32), types)

    settings, key = SETTINGS[case.setting][1] if case.setting else {}, jax.random.key(0)
    sizes = {"input_size": case.width, "hidden_size": case.width}
    init = partial(LAYERS[case.cell], **sizes, **settings, bidirectional=not case.timed)
    layer = normal(jax.eval_shape(init, key), case.width**-0.5)
    x = rng.standard_normal((*shape, case.width), np.float32)
    if case.timed:
        return layer, x.astype(case.dtype), None, {}
    mask, reset = rng.random(shape) < 0.8, rng.random(shape) < 0.5 / case.steps
    x[~mask] = np.nan
    state = normal(layer.initial_state(case.batch))
    return layer, x.astype(case.dtype), state, {"mask": mask, "reset": reset, "key": key}
