"""The usual optimizers as state programs, with optax's formulas, arguments and defaults.

Each program is cached on its flags, so that making an optimizer again compiles nothing.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from cells.checks import naming_errors
from nnlib.optim.transformations import Setting, transformation
from nnlib.pointwise.programs import StateProgram, state_program

if TYPE_CHECKING:
    from optax import GradientTransformationExtraArgs as Transformation


@naming_errors
def sgd(
    learning_rate: Setting,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> "Transformation":
    """Gradient descent, with momentum if one is given.

        trace = gradient + momentum * trace
        update = -learning_rate * trace

    `learning_rate` is a number, or a function of the step count. `nesterov` steps along
    `gradient + momentum * trace` instead. `trace` is stored in `accumulator_dtype`.
    """
    slots = {"learning_rate": learning_rate, **_momentum_slots(momentum)}
    program = _sgd(momentum is not None, nesterov)
    return transformation(program, slots, storage={"trace": accumulator_dtype})


@functools.cache
def _sgd(momentum: bool, nesterov: bool) -> StateProgram:
    def sgd(s: Any) -> None:
        direction = _with_momentum(s, s.gradient, nesterov) if momentum else s.gradient
        s.update = -s.learning_rate * direction

    return state_program(sgd)


@naming_errors
def adagrad(
    learning_rate: Setting, initial_accumulator_value: ArrayLike = 0.1, eps: ArrayLike = 1e-7
) -> "Transformation":
    """Adagrad (Duchi, Hazan and Singer, 2011).

        sum_of_squares += gradient**2
        update = -learning_rate * gradient / sqrt(sum_of_squares + eps)

    `learning_rate` is a number, or a function of the step count. The sum starts at
    `initial_accumulator_value`.
    """
    slots = {"learning_rate": learning_rate, "sum_of_squares": initial_accumulator_value}
    return transformation(_adagrad(), {**slots, "eps": eps})


@functools.cache
def _adagrad() -> StateProgram:
    def adagrad(s: Any) -> None:
        s.sum_of_squares = s.gradient * s.gradient + s.sum_of_squares
        direction = s.gradient / jnp.sqrt(s.sum_of_squares + s.eps)
        s.update = -s.learning_rate * jnp.where(s.sum_of_squares == 0, 0, direction)

    return state_program(adagrad)


@naming_errors
def rmsprop(
    learning_rate: Setting,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> "Transformation":
    """RMSProp (Tieleman and Hinton, 2012).

        nu = (1 - decay) * gradient**2 + decay * nu
        update = -learning_rate * gradient / sqrt(nu + eps)

    `learning_rate` is a number, or a function of the step count. `nu` starts at `initial_scale`.
    Without `eps_in_sqrt`, the divisor is `sqrt(nu) + eps`. `centered` subtracts the square of the
    gradient's running mean from `nu`, and `bias_correction` divides both averages by
    `1 - decay**t` at step t. `momentum` and `nesterov` act on the update, as in `sgd`.
    """
    _check_decays("rmsprop", may_be_one=not bias_correction, decay=decay)
    slots = {"learning_rate": learning_rate, "nu": initial_scale, "eps": eps}
    slots |= {"decay": decay, "weight": 1 - decay, **_momentum_slots(momentum)}
    if centered:
        slots["mu"] = 0.0
    if bias_correction:
        slots["correction"] = _bias_correction(decay)
    program = _rmsprop(eps_in_sqrt, centered, momentum is not None, nesterov, bias_correction)
    return transformation(program, slots)


@functools.cache
def _rmsprop(
    eps_in_sqrt: bool, centered: bool, momentum: bool, nesterov: bool, bias_correction: bool
) -> StateProgram:
    def rmsprop(s: Any) -> None:
        s.nu = s.weight * (s.gradient * s.gradient) + s.decay * s.nu
        variance = s.nu * s.correction if bias_correction else s.nu
        if centered:
            s.mu = s.weight * s.gradient + s.decay * s.mu
            mean = s.mu * s.correction if bias_correction else s.mu
            # Rounding can take the variance of a steady gradient below zero.
            variance = jnp.maximum(variance - mean * mean, 0)
        scale = jnp.sqrt(variance + s.eps) if eps_in_sqrt else jnp.sqrt(variance) + s.eps
        step = -s.learning_rate * (s.gradient / scale)
        s.update = _with_momentum(s, step, nesterov) if momentum else step

    return state_program(rmsprop)


@naming_errors
def adam(
    learning_rate: Setting,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> "Transformation":
    """Adam (Kingma and Ba, 2015). At step t, counted from 1:

        mu = (1 - b1) * gradient + b1 * mu
        nu = (1 - b2) * gradient**2 + b2 * nu
        update = -learning_rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    `learning_rate` is a number, or a function of the step count. `mu` is stored in `mu_dtype`, and
    `nesterov` gives NAdam. Like every optimizer here, it is an `optax.GradientTransformation`.

    >>> optimizer, weights = nn.optim.adam(0.5), jnp.ones(2)
    >>> updates, state = optimizer.update(jnp.array([3.0, -2.0]), optimizer.init(weights), weights)
    >>> print(*(f"{weight:.2f}" for weight in nn.apply_updates(weights, updates)))
    0.50 1.50
    """
    slots = _adam_slots(learning_rate, b1, b2, eps, eps_root, nesterov)
    return transformation(
        _adam(nesterov, "eps_root" in slots, decays=False), slots, storage={"mu": mu_dtype}
    )


@naming_errors
def adamw(
    learning_rate: Setting,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Setting = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> "Transformation":
    """Adam, less `learning_rate * weight_decay * parameter` (Loshchilov and Hutter, 2019).

    `weight_decay` may be a function of the step count too. `mask` says which parameters decay: a
    tree of booleans, or a function of the parameters that returns one. By default all do.
    """
    slots = _adam_slots(learning_rate, b1, b2, eps, eps_root, nesterov)
    return transformation(
        _adam(nesterov, "eps_root" in slots, decays=True),
        {**slots, "weight_decay": weight_decay},
        storage={"mu": mu_dtype},
        masks=None if mask is None else {"weight_decay": mask},
    )


@functools.cache
def _adam(nesterov: bool, eps_root: bool, decays: bool) -> StateProgram:
    def adam(s: Any) -> None:
        s.mu = s.weight1 * s.gradient + s.b1 * s.mu
        s.nu = s.weight2 * (s.gradient * s.gradient) + s.b2 * s.nu
        if nesterov:
            mean = s.b1 * (s.mu * s.next_correction1) + s.weight1 * (s.gradient * s.correction1)
        else:
            mean = s.mu * s.correction1
        square = s.nu * s.correction2
        direction = mean / (jnp.sqrt(square + s.eps_root if eps_root else square) + s.eps)
        if decays:
            direction = direction + s.weight_decay * s.parameter
        s.update = -s.learning_rate * direction

    adam.__name__ = "adamw" if decays else "adam"
    return state_program(adam)


def _adam_slots(
    learning_rate: Setting, b1: Any, b2: Any, eps: Any, eps_root: Any, nesterov: bool
) -> dict[str, Setting]:
    _check_decays("Adam", may_be_one=False, b1=b1, b2=b2)
    slots = {"learning_rate": learning_rate, "eps": eps}
    if not isinstance(eps_root, int | float) or eps_root:
        slots["eps_root"] = eps_root  # The compiler cannot drop a fenced addition of zero.
    # 1 - b is a slot of its own because Python works it out in double precision.
    slots |= {"mu": 0.0, "b1": b1, "weight1": 1 - b1, "correction1": _bias_correction(b1)}
    slots |= {"nu": 0.0, "b2": b2, "weight2": 1 - b2, "correction2": _bias_correction(b2)}
    return slots | ({"next_correction1": _bias_correction(b1, ahead=1)} if nesterov else {})


def _with_momentum(s: Any, step: Array, nesterov: bool) -> Array:
    s.trace = step + s.momentum * s.trace
    return step + s.momentum * s.trace if nesterov else s.trace


def _momentum_slots(momentum: ArrayLike | None) -> dict[str, Setting]:
    return {} if momentum is None else {"momentum": momentum, "trace": 0.0}


def _bias_correction(decay: Any, ahead: int = 0) -> Setting:
    """One over the total weight that an average, begun at zero, has given to the gradients so far.

    Dividing each element by that weight instead would make Adam half as slow again.
    """
    return lambda count: 1 / (1 - decay ** (count.astype(float) + (1 + ahead)))


def _check_decays(optimizer: str, *, may_be_one: bool, **decays: Any) -> None:
    for name, decay in decays.items():
        if isinstance(decay, int | float) and not (0 <= decay < 1 or (may_be_one and decay == 1)):
            limit = "≤" if may_be_one else "<"
            raise ValueError(f"{optimizer} needs 0 ≤ {name} {limit} 1, but got {decay}.")
