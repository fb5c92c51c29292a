from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from recurrent_oracle import OPTIMISED, assert_close_with_dtypes

import nnlib as nn

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(4, 2)).astype(np.float32), "b": np.float32(0.5), "none": None}
GRADIENTS = jax.tree.map(lambda p: RNG.normal(size=(5, *p.shape)).astype(np.float32), PARAMS)
SCHEDULE = optax.linear_schedule(0.3, 0.1, 4)


def train(library, optimizer, params, gradients, wrap=lambda gradient: gradient):
    def step(carry, gradient):
        updates, state = optimizer.update(wrap(gradient), carry[1], carry[0])
        return (library.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), gradients)[0]


assert_close = partial(assert_close_with_dtypes, rtol=2e-5, atol=2e-6)


OPTIMIZERS = {
    "sgd": lambda lib: lib.sgd(SCHEDULE),
    "nesterov": lambda lib: lib.sgd(0.1, 0.9, True),
    "adagrad": lambda lib: lib.adagrad(0.1, 0.2, 0.01),
    "rmsprop": lambda lib: lib.rmsprop(0.1, eps=0.01),
    "centered": lambda lib: lib.rmsprop(SCHEDULE, 0.8, 0.01, 1.0, False, True, 0.5, True, True),
    "adam": lambda lib: lib.adam(SCHEDULE, eps=0.01, eps_root=0.02),
    "nadam": lambda lib: lib.adam(0.1, 0.8, 0.9, nesterov=True),
    "adamw": lambda lib: lib.adamw(
        0.1, weight_decay=SCHEDULE, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    ),
    # This bound clips some steps and not others.
    "clip": lambda lib: optax.chain(
        lib.clip_by_global_norm(2.8), lib.sgd(0.1, 0.9), optax.ema(0.5)
    ),
    "injected": lambda lib: optax.inject_hyperparams(lib.adamw)(SCHEDULE),
    "partition": lambda lib: optax.partition(
        {"a": lib.adam(0.1), "b": lib.sgd(0.1)}, {"w": "a", "b": "b", "none": None}
    ),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_dense_steps_agree_with_optax(make):
    def both(*args):
        return [train(lib, make(lib), *args)[0] for lib in (nn.optim, optax)]

    assert_close(*jax.jit(both)(PARAMS, GRADIENTS))


def test_applying_an_update_does_not_fuse_with_its_last_product():
    start, gradients = np.float32(RNG.normal(size=99)), np.float32(RNG.normal(size=(3, 99)))
    run = jax.jit(
        lambda *args: train(optax, nn.optim.sgd(0.1, 0.9), *args)[0], compiler_options=OPTIMISED
    )
    expected, trace = start, 0
    for gradient in gradients:
        trace = gradient + np.float32(0.9) * trace
        expected = expected - np.float32(0.1) * trace
    np.testing.assert_array_equal(run(start, gradients), expected, strict=True)


def test_half_precision_parameters_get_float32_moments():
    # In float16 this gradient's square, and eps, are both 0.
    gradients, optimizer = (
        np.full((1, 2), 1e-4, np.float16),
        nn.optim.adam(0.5, mu_dtype="bfloat16"),
    )
    params, state = train(nn, optimizer, np.ones(2, np.float16), gradients)
    np.testing.assert_array_equal(params, np.float16([0.5, 0.5]), strict=True)
    assert (state.slots["mu"].dtype, state.slots["nu"].dtype) == (jnp.bfloat16, jnp.float32)


def test_adam_leaves_untouched_rows_and_their_moments_alone():
    def one_row(row):
        return nn.Scatter((3, 1), row, jnp.ones(1))

    table, state = train(nn, nn.optim.adam(0.1), jnp.zeros((3, 1)), jnp.arange(2), one_row)
    second = -0.1 * (0.1 / 0.19) / np.sqrt(0.001 / 0.001999)
    np.testing.assert_allclose(table[:, 0], [-0.1, second, 0], rtol=2e-5)
    np.testing.assert_allclose(state.slots["mu"][:, 0], [0.1, 0.1, 0])


def test_an_integer_gradient_gives_a_floating_update():
    np.testing.assert_array_equal(update(nn.optim.sgd(0.25), np.array([1, 2]))[0], [-0.25, -0.5])


def scatter(gradient):
    return nn.Scatter((6, 2), *gradient)


@pytest.mark.parametrize("name", ["adagrad", "centered", "adamw"])
def test_a_sparse_step_is_the_dense_step_of_its_rows(name):
    make, table = OPTIMIZERS[name], np.float32(RNG.normal(size=(6, 2)))
    ids, rows = np.tile([4, 1, 4], (3, 1)), np.float32(RNG.normal(size=(3, 3, 2)))
    totals = np.stack([rows[:, 1], rows[:, 0] + rows[:, 2]], axis=1)

    @jax.jit
    def both():
        ours, theirs = (optax.chain(x.clip_by_global_norm(1.0), make(x)) for x in (nn.optim, optax))
        sparse = train(nn, ours, table, (ids, rows), scatter)
        return sparse[0], train(optax, theirs, table[[1, 4]], totals)[0]

    actual, touched = map(np.asarray, both())
    assert_close(actual[[1, 4]], touched)
    np.testing.assert_array_equal(actual[[0, 2, 3, 5]], table[[0, 2, 3, 5]])


OTHERS = {
    "sgd": optax.sgd(0.1),
    "adamw": optax.adamw(SCHEDULE),
    "adagrad": optax.adagrad(0.1),
    "lion": optax.lion(0.1),
    "clip": optax.clip(0.5),
    "clip_by_global_norm": optax.clip_by_global_norm(0.5),
    "centralize": optax.centralize(),
    "zero_nans": optax.zero_nans(),
    "trust_ratio": optax.scale_by_trust_ratio(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_optax_gives_the_dense_answer_for_a_scatter_or_raises(name):
    table, optimizer = np.float32(RNG.normal(size=(6, 2))), OTHERS[name]
    gradients = np.array([[4, 1, 4], [0, 0, 1]]), np.float32(RNG.normal(size=(2, 3, 2)))

    def run(wrap):
        return train(optax, optimizer, table, gradients, wrap)[0]

    try:
        results = jax.jit(lambda: (run(scatter), run(lambda g: scatter(g).dense())))()
    except (TypeError, ValueError, AttributeError):
        assert name not in ("sgd", "adamw"), "Arithmetic operators are all that these need."
    else:
        assert_close(*results)


def test_a_users_program_takes_schedules_and_initial_values():
    @nn.state_program
    def countdown(s):
        s.fuel = s.fuel - s.burn
        s.update = s.fuel * s.gradient - s.parameter

    optimizer = nn.optim.from_program(countdown, fuel=10.0, burn=lambda count: count + 1)
    params, state = train(nn, optimizer, jnp.float32(5), jnp.array([1.0, 2.0]))
    assert (params, state.slots["fuel"], state.count) == (14, 7, 2)


def update(optimizer, gradient, params=None):
    return optimizer.update(gradient, optimizer.init(np.ones(2, np.float32)), params)


def writing(slot):
    return nn.state_program(lambda s: setattr(s, slot, s.rate * s.gradient))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nn.optim.adam(0.1, b2=1.0), "b2 < 1, but got 1.0"),
        (lambda: nn.optim.clip_by_global_norm(-1), "but got -1"),
        (lambda: update(nn.optim.adamw(0.1), np.ones(2)), "needs the parameters"),
        (lambda: update(nn.optim.adam(0.1), np.ones(1)), r"shape \(2,\), but got \(1,\)"),
        (lambda: update(nn.optim.sgd(np.ones(2)), np.ones(2)), "scalar learning_rate"),
        (lambda: nn.apply_updates(np.ones(2), nn.Scatter((3,), [2], [1.0])), r"got \(3,\)"),
        (lambda: nn.optim.from_program(writing("parameter"), rate=1), "must write slot 'update'"),
        (lambda: nn.optim.from_program(writing("update")), "'rate', which is missing"),
        (lambda: nn.optim.from_program(writing("update"), rate=1, b=1), "no slot 'b'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
