import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn

KEY = jax.random.key(0)
MODEL = {"w": np.array([1.0, -2.0], np.float32)}
STATE = np.zeros(2, np.float32)
OPTIMIZER = optax.sgd(0.1, momentum=0.5)


def loss(model, batch, key, state):
    noise = jax.random.uniform(key, (2,))
    return jnp.sum((model["w"] - batch - noise - state) ** 2), 0.25 * model["w"]


def batches(step):
    return np.float32(step % 3)


def fit(**changes):
    arguments = {"model": MODEL, "loss": loss, "batches": batches, "optimizer": OPTIMIZER}
    return nn.fit(**arguments | {"key": KEY, "steps": 30, "state": STATE, "every": 10} | changes)


def at_step(when, action):
    """The usual batches, except that `action` runs at one step, and may replace its batch."""
    return lambda step: np.float32(action() or batches(step)) if step == when else batches(step)


@pytest.fixture(scope="module")
def whole():
    return fit(validate=lambda model: model["w"][0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "run.safetensors"


def assert_same_run(result, whole):
    assert result.step == whole.step and result.history.loss == whole.history.loss
    for part in "model", "optimizer_state", "state":
        jax.tree.map(np.testing.assert_array_equal, getattr(result, part), getattr(whole, part))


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


def test_slices_equal_one_run(whole, path):
    for steps in 7, 20, 30:
        result = fit(steps=steps, checkpoint=path, validate=lambda model: {"é/~": model["w"][0]})
    assert_same_run(result, whole)
    figures = result.history.validation["é/~"]
    assert figures == whole.history.validation["validation"] | {7: figures[7]}
    assert nn.load(path, MODEL, under="model")["w"].tolist() == whole.model["w"].tolist()
    with pytest.raises(ValueError, match='under="model"'):
        nn.load(path, MODEL)


def test_timed_slices_equal_one_run(whole, path):
    results = [fit(checkpoint=path, seconds=1e-9, every=30) for _ in range(4)]
    assert [result.step for result in results] == [8, 16, 24, 30]
    assert_same_run(results[-1], whole)


def test_a_finished_run_is_returned_and_another_run_is_refused(whole, path):
    fit(checkpoint=path)
    data = path.read_bytes()
    for steps in 30, 10:
        assert_same_run(fit(checkpoint=path, steps=steps, batches=pytest.fail), whole)
    for change, message in [
        ({"key": jax.random.key(1)}, r"key \[0, 0\], but fit got \[0, 1\]"),
        ({"model": {"w": np.ones(3, np.float32)}}, "/model/w"),
        ({"optimizer": optax.adagrad(0.1)}, "/optimizer"),
        ({"state": None}, "/state"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(checkpoint=path, steps=40, **change)
    assert path.read_bytes() == data


def test_a_file_that_is_no_run_is_not_overwritten(path):
    nn.save(path, MODEL)
    with pytest.raises(ValueError, match="not a run"):
        fit(checkpoint=path)
    path.write_text("notes")
    with pytest.raises(ValueError, match="not a checkpoint"):
        fit(checkpoint=path)
    with pytest.raises(OSError):
        fit(checkpoint=path / "inside", batches=pytest.fail)
    assert path.read_text() == "notes"


def test_a_bad_loss_names_its_step_and_keeps_the_checkpoint(whole, path):
    with pytest.raises(FloatingPointError, match="loss at step 19 is inf.*first 10 steps"):
        fit(checkpoint=path, batches=at_step(19, lambda: np.inf))
    assert nn.load(path, 0, under="step") == 10
    assert_same_run(fit(checkpoint=path), whole)


def test_bad_weights_behind_a_finite_loss_are_not_saved(path):
    def root(model, batch, key):
        return jnp.sqrt(model["w"][0] ** 2 * batch)  # At 0 its gradient is NaN.

    model = MODEL | {"forbidden": np.float32("-inf")}
    with pytest.raises(FloatingPointError, match="after step 19"):
        fit(model=model, loss=root, state=None, checkpoint=path, batches=lambda i: float(i != 19))
    assert nn.load(path, 0, under="step") == 10


def test_a_fault_in_validation_costs_no_training(path):
    with pytest.raises(TypeError, match="number or a dict of numbers"):
        fit(checkpoint=path, steps=10, validate=lambda model: model["w"])
    result = fit(checkpoint=path, steps=10, batches=pytest.fail, validate=lambda model: 2)
    assert result.history.validation == {"validation": {10: 2}}


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture
def default_interrupts():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_an_interrupt_stops_a_script_after_saving(whole, path, monkeypatch, default_interrupts):
    monkeypatch.delattr(sys, "ps1", raising=False)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=path, batches=at_step(13, interrupt))
    assert nn.load(path, 0, under="step") == 13
    assert_same_run(fit(checkpoint=path), whole)


def test_in_a_notebook_an_interrupt_inside_a_step_returns_that_step(
    whole, monkeypatch, default_interrupts, capsys
):
    def interrupted(*arguments):
        interrupt()
        return loss(*arguments)

    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    result = fit(loss=interrupted)
    assert result.step == 1 and result.history.loss == whole.history.loss[:1]
    assert result.model["w"].tolist() != MODEL["w"].tolist()
    output = capsys.readouterr()
    assert "step 1 of 30: interrupted" in output.out and "/30" in output.err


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
        ({"batches": [1.0]}, TypeError, "function of the step"),
        ({"optimizer": optax.adam}, TypeError, "optimizer such as"),
        ({"mesh": 4}, TypeError, "Mesh"),
        ({"model": {"f": "tanh"}}, TypeError, "model/f is 'tanh'"),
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
