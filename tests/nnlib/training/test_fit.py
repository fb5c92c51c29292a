"""What `fit` computes, prints and refuses, with any optimizer and with frozen leaves."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from small_run import KEY, MODEL, OPTIMIZER, fit, loss

import nnlib as nn


def test_fit_equals_momentum_worked_by_hand(whole):
    w, velocity, state, losses, firsts = MODEL["w"].astype(float), 0, 0, [], {}
    for step in range(30):
        error = (
            w - step % 3 - np.asarray(jax.random.uniform(jax.random.fold_in(KEY, step), 2)) - state
        )
        losses.append(error @ error)
        state, velocity = 0.25 * w, 0.5 * velocity + 2 * error
        w = w - 0.1 * velocity
        firsts[step + 1] = w[0]
    np.testing.assert_allclose(whole.history.loss, losses, rtol=1e-4)
    np.testing.assert_allclose([whole.model["w"], whole.state], [w, state], rtol=1e-5)
    expected = {step: pytest.approx(firsts[step], 1e-5) for step in (10, 20, 30)}
    assert whole.history.validation == {"validation": expected}


def test_the_callers_model_and_each_validated_one_stay_usable():
    shared, kept = jnp.ones(2), []
    model = {"w": shared, "unused": shared}
    result = fit(model=model, state=shared, validate=kept.append)
    assert shared.tolist() == [1, 1]
    assert kept[0]["w"].tolist() != kept[-1]["w"].tolist() == result.model["w"].tolist()


def test_lengths_from_1_to_100_compile_at_most_8_times():
    compiled = []

    def record(event, duration, **details):
        if event.endswith("backend_compile_duration") and "train_step" in details["fun_name"]:
            compiled.append(event)

    def loss(model, batch, key):
        return jnp.sum(model * batch.values)

    data = nn.buckets([np.ones(n, np.float32) for n in range(1, 101)], 3, key=KEY)
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        fit(model=1.0, loss=loss, batches=data, state=None, steps=3 * data.steps_per_epoch)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert 1 < len(compiled) <= 8


def test_the_host_queues_steps_before_it_reads_a_loss():
    asked = []

    def poisoned(step):
        asked.append(step)
        return np.float32("nan")

    with pytest.raises(FloatingPointError, match="loss at step 0 is nan"):
        fit(batches=poisoned, steps=1000, every=1000)
    assert asked == list(range(16))


def test_a_log_gets_a_line_at_each_validation_and_no_bar(whole, monkeypatch, capsys):
    monkeypatch.delattr(sys, "ps1", raising=False)
    fit(validate=lambda model: {"accuracy": 0.5})
    output = capsys.readouterr()
    mean = np.mean(whole.history.loss[10:20])
    assert f"step 20 of 30: training loss {mean:.5g}, accuracy 0.5," in output.out
    assert output.out.count("\n") == 3 and not output.err
    fit(progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"steps": 1.5}, ValueError, "steps.*1.5"),
        ({"every": 0}, ValueError, "every.*0"),
        ({"seconds": 0}, ValueError, "seconds"),
        ({"key": 0}, TypeError, "PRNG key"),
        ({"batches": {"x": 1.0}}, TypeError, "function of the step"),
        ({"batches": []}, ValueError, "at least a batch"),
        ({"batches": [["text"]]}, TypeError, "arrays and numbers.*'text'"),
        ({"patience": 2}, ValueError, "validate="),
        ({"patience": 0, "validate": float}, ValueError, "patience.*0"),
        ({"patience": 2, "validate": lambda m: None}, ValueError, "return a metric"),
        ({"patience": 2, "validate": jax.jit(lambda m: {"b": 0, "a": 0})}, ValueError, "sorted"),
        ({"frozen": "v"}, ValueError, "frozen to name.*'v'"),
        ({"frozen": {"v": True}}, ValueError, "booleans in the form"),
        ({"frozen": {"w": 1.0}}, TypeError, "booleans in the form"),
        ({"frozen": "w"}, ValueError, "something to train"),
        ({"model": MODEL | {"rate": 0.3}}, TypeError, "frozen=.*0.3 at model/rate"),
        ({"model": MODEL | {"f": len}, "frozen": "f"}, TypeError, "frozen leaves.*model/f"),
        ({"has_aux": True}, TypeError, r"\(number, new state, dict of metrics\)"),
        ({"has_aux": True, "loss": lambda *x: (*loss(*x), x[0])}, TypeError, "dict of numbers"),
        ({"loss": lambda *x: (*loss(*x), {})}, TypeError, "has_aux=True"),
        ({"optimizer": optax.adam}, TypeError, "optimizer such as"),
        ({"mesh": 4}, TypeError, "Mesh"),
        ({"model": {"f": "tanh"}}, TypeError, "'tanh' at model/f"),
        ({"loss": lambda m, *_: m["w"], "state": None}, TypeError, r"one number.*float32\[2\]"),
        ({"loss": lambda m, *_: m["w"].sum()}, TypeError, "new state"),
        ({"loss": lambda m, *_: (m["w"].sum(), 0.0)}, ValueError, "structure and shapes"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        fit(**change)


@pytest.mark.parametrize(
    "optimizer",
    [optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZER), optax.MultiSteps(OPTIMIZER, 2)],
    ids=["clipping", "accumulating"],
)
def test_an_optimizer_that_cannot_take_sparse_gradients_gets_dense_ones(optimizer):
    def table(sparse):
        model = nn.Embedding.init(KEY, 5, 2, sparse=sparse)
        settings = {"loss": lambda f, ids, key: jnp.sum(f(ids) ** 2), "state": None, "steps": 4}
        result = fit(
            model=model, batches=lambda n: np.array([n, 1]), optimizer=optimizer, **settings
        )
        assert (result.model.table[:4] != model.table[:4]).all()
        return result.model.table

    np.testing.assert_allclose(table(True), table(False), rtol=1e-6)


@pytest.mark.parametrize("where", ["user", "nnlib"])
def test_another_error_on_the_sparse_path_is_not_hidden_by_a_dense_retry(where):
    calls = []

    def once(message):
        calls.append(message)
        if len(calls) == 1:
            raise ValueError(message)

    optimizer = {
        "user": optax.stateless(lambda gradient, model: once("a slip") or gradient),
        "nnlib": nn.optim.adam(lambda count: once("a slip about a Scatter") or 0.1),
    }[where]
    model = nn.Embedding.init(KEY, 5, 2, sparse=True)
    with pytest.raises(ValueError, match="a slip"):
        fit(model=model, loss=lambda f, *_: f([1]).sum(), state=None, optimizer=optimizer)


def test_optimizers_get_the_loss_and_its_function():
    def square(model, *_):
        return jnp.sum(model["w"] ** 2)

    def minimum(optimizer, steps):
        return fit(loss=square, state=None, optimizer=optimizer, steps=steps).model["w"]

    # Polyak's step, loss / |gradient|², is a quarter here, and so halves the weights.
    np.testing.assert_allclose(minimum(optax.polyak_sgd(), 3), MODEL["w"] / 8, rtol=1e-6)
    search = optax.chain(
        optax.sgd(4.0), optax.scale_by_backtracking_linesearch(9, decrease_factor=0.5)
    )
    np.testing.assert_allclose(minimum(search, 1), 0, atol=1e-6)

    def only_value(gradient, state, model, *, value):
        return {"w": jnp.full(2, value)}, state

    assert minimum(OPTIMIZER._replace(update=only_value), 1).tolist() == [6, 3]


@pytest.mark.parametrize(
    "frozen",
    [
        ["/kept", "rate", "words"],
        {"kept": True, "rate": True, "words": True, "table": False},
        lambda model: {name: name != "table" for name in model},
    ],
    ids=["names", "mask", "function"],
)
def test_frozen_leaves_keep_their_bits_and_the_rest_trains_as_alone(frozen, path):
    kept = {"w": np.array([0.5, -0.0]), "ids": np.array([1, 3])}
    model = {"kept": kept, "rate": 0.25, "words": ["a"]}
    model["table"] = nn.Embedding.init(KEY, 5, 2, sparse=True)

    def loss(model, batch, key):
        assert type(model["rate"]) is float and model["words"] == ["a"]
        return model["rate"] * jnp.sum(
            (model["table"](model["kept"]["ids"]) - model["kept"]["w"]) ** 2
        )

    # Weight decay would move a weight whose gradient was only set to zero.
    settings = {"optimizer": nn.optim.adamw(0.1, weight_decay=0.5), "state": None}
    for steps in 2, 4:
        result = fit(
            model=model, loss=loss, frozen=frozen, checkpoint=path, steps=steps, **settings
        )
    alone = fit(
        model=model["table"], loss=lambda t, *x: loss(model | {"table": t}, *x), steps=4, **settings
    )
    np.testing.assert_allclose(result.model["table"].table, alone.model.table, rtol=1e-6)
    assert (result.model["table"].table[0] == model["table"].table[0]).all()  # It stayed sparse.
    for each in result.model, nn.load(path, under="model"):
        assert each["kept"]["w"].tobytes() == kept["w"].astype(np.float32).tobytes()
        assert (each["rate"], each["words"]) == (0.25, ["a"])
    assert len(jax.tree.leaves(result.optimizer_state.slots)) == 2
    with pytest.raises(ValueError, match="model/words/0 to be 'a'"):
        fit(model=model | {"words": ["b"]}, loss=loss, frozen=frozen, checkpoint=path, **settings)


@pytest.mark.parametrize(
    "mode",
    [
        jax.disable_jit,
        jax.enable_x64,
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.debug_nans(True),
    ],
    ids=["no jit", "x64", "strict dtypes", "strict ranks", "debug nans"],
)
def test_a_run_works_and_resumes_in_jaxs_modes(mode, path):
    def loss(model, batch, key, state):
        value = jnp.sum((model["w"] - batch.at[0].set(0)) ** 2)
        return value, state + 1, {"calls": state}

    settings = {"loss": loss, "has_aux": True, "state": 0, "optimizer": optax.sgd(0.25)}
    settings |= {"validate": lambda m: m["w"][0], "patience": 9, "checkpoint": path}
    with mode():
        for steps in 1, 3:
            result = fit(batches=[np.zeros(2, np.float32)], steps=steps, **settings)
    assert result.history.loss == [5, 5 / 4, 5 / 16] and result.history.aux == {"calls": [0, 1, 2]}
