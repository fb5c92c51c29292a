import os
import signal
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
    assert [result.finished for result in results] == [False, False, False, True]
    assert_same_run(results[-1], whole)


def test_a_finished_run_is_returned_and_another_run_is_refused(whole, path):
    fit(checkpoint=path)
    data = path.read_bytes()
    for steps in 30, 10:
        with pytest.warns(UserWarning, match="no step.*finished run of 30 steps") as caught:
            result = fit(checkpoint=path, steps=steps, batches=pytest.fail, progress=False)
        assert_same_run(result, whole)
        assert caught[0].filename == __file__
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
    result = fit(checkpoint=path, steps=20, validate=lambda model: 2)
    assert result.history.validation == {"validation": {10: 2, 20: 2}}


def raising(error):
    def action(*_, **__):
        raise error

    return action


@pytest.mark.parametrize(
    "action, error",
    [
        (raising(OSError("unreachable")), OSError),
        (raising(FloatingPointError("in the loader")), FloatingPointError),
        (lambda: [1.0, 2.0, 3.0], (TypeError, ValueError)),  # The loss cannot take this shape.
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
    ],
    ids=["loader", "overflow", "shape", "sigterm"],
)
def test_whatever_stops_a_run_its_steps_are_saved(whole, path, action, error):
    with pytest.raises(error):
        fit(checkpoint=path, batches=at_step(13, action))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert nn.load(path, under="step") == 13 and os.listdir(path.parent) == [path.name]
    assert_same_run(fit(checkpoint=path), whole)


def test_an_error_after_divergence_keeps_the_good_checkpoint_and_says_so(path):
    def failing(step):
        return raising(OSError("gone"))() if step == 13 else at_step(12, lambda: np.nan)(step)

    with pytest.raises(OSError, match="(?s)gone.*loss at step 12 is nan"):
        fit(checkpoint=path, batches=failing)
    assert nn.load(path, under="step") == 10


@pytest.mark.parametrize("part", ["optimizer", "state"])
def test_an_infinite_moment_or_state_is_not_saved(path, part):
    def spiking(model, batch, key, state):
        if part == "state":
            return model["w"].sum(), state + batch * batch
        return model["w"].sum() * batch, state

    # The plateau's best loss starts as inf and becomes finite, which must excuse no other leaf.
    optimizer = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())
    with pytest.raises(FloatingPointError, match=f"^{part}.* not finite after step 19"):
        fit(checkpoint=path, loss=spiking, optimizer=optimizer, batches=at_step(13, lambda: 1e20))
    assert nn.load(path, under="step") == 10


def test_a_checkpoint_in_use_is_refused(whole, path):
    def second():
        with pytest.raises(RuntimeError, match="in use by another call of fit"):
            fit(checkpoint=link, batches=pytest.fail)

    (link := path.parent.with_name("link")).symlink_to(path)
    assert_same_run(fit(checkpoint=path, batches=at_step(3, second)), whole)


def test_a_run_that_ended_while_this_one_started_is_not_overwritten(path):
    def other():
        fit(checkpoint=path, key=jax.random.key(1), steps=2)

    with pytest.raises(RuntimeError, match="written by another run"):
        fit(checkpoint=path, batches=at_step(0, other))
    assert nn.load(path, under="step") == 2


def test_a_run_resumes_only_with_its_kind_of_optimizer(tmp_path):
    def clipped(optimizer):
        return optax.chain(nn.optim.clip_by_global_norm(1.0), optimizer)

    inject = optax.inject_hyperparams
    pairs = [
        (nn.optim.adam, lambda rate: nn.optim.rmsprop(rate, centered=True), clipped),
        (optax.adam, optax.adamax, lambda optimizer: optax.MultiSteps(optimizer, 2)),
        (inject(optax.adam), inject(optax.adamw), clipped),
    ]
    for number, (first, other, wrap) in enumerate(pairs):
        path = tmp_path / str(number)
        fit(checkpoint=path, steps=1, optimizer=wrap(first(0.1)))
        with pytest.raises(ValueError, match="run of the optimizer .*adam, but fit got"):
            fit(checkpoint=path, steps=2, optimizer=wrap(other(0.1)))
        assert fit(checkpoint=path, steps=2, optimizer=wrap(first(0.2))).step == 2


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
        ({"batches": {"x": 1.0}}, TypeError, "function of the step"),
        ({"batches": []}, ValueError, "at least a batch"),
        ({"batches": [["text"]]}, TypeError, "arrays and numbers.*'text'"),
        ({"patience": 2}, ValueError, "validate="),
        ({"patience": 0, "validate": float}, ValueError, "patience.*0"),
        ({"patience": 2, "validate": lambda m: None}, ValueError, "return a figure"),
        ({"patience": 2, "validate": jax.jit(lambda m: {"b": 0, "a": 0})}, ValueError, "sorted"),
        ({"frozen": "v"}, ValueError, "frozen to name.*'v'"),
        ({"frozen": {"v": True}}, ValueError, "booleans in the form"),
        ({"frozen": {"w": 1.0}}, TypeError, "booleans in the form"),
        ({"frozen": "w"}, ValueError, "something to train"),
        ({"model": MODEL | {"rate": 0.3}}, TypeError, "frozen=.*0.3 at model/rate"),
        ({"model": MODEL | {"f": len}, "frozen": "f"}, TypeError, "frozen leaves.*model/f"),
        ({"has_aux": True}, TypeError, r"\(number, new state, dict of figures\)"),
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


def test_the_history_keeps_the_losss_figures_across_a_resume(whole, path, capsys):
    def with_figures(model, batch, key, state):
        return *loss(model, batch, key, state), {"batch": batch, "is two": batch == 2}

    fit(checkpoint=path, steps=4)
    for steps in 13, 30:
        result = fit(checkpoint=path, steps=steps, loss=with_figures, has_aux=True)
    assert_same_run(result, whole)
    expected = [np.nan] * 4 + [step % 3 for step in range(4, 30)]
    np.testing.assert_array_equal(result.history.aux["batch"], expected)
    assert result.history.aux["is two"][4:] == [n == 2 for n in expected[4:]]
    assert "training batch 1.1, training is two 0.4," in capsys.readouterr().out


@given(
    st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.0, np.nan]), min_size=8, max_size=8),
    st.integers(1, 3),
    st.integers(1, 7),
)
def test_patience_stops_at_the_same_step_with_the_same_best_after_a_resume(
    tmp_path_factory, figures, patience, first_slice
):
    lowest, best, waited, stop = np.inf, None, 0, 8
    for step, figure in enumerate(figures, 1):
        lowest, best, waited = (figure, step, 0) if figure < lowest else (lowest, best, waited + 1)
        if waited == patience:
            stop = step
            break

    path = tmp_path_factory.mktemp("patience") / "run"
    for steps in first_slice, 8:
        with warnings.catch_warnings(action="ignore"):
            result = counting(steps, path, lambda n: figures[n - 1], every=1, patience=patience)
    assert (result.step, result.best_step, result.finished) == (stop, best, True)
    assert result.best == best == nn.load(path).get("best")


def counting(steps, path, figure, **settings):
    """A run whose one weight is the number of steps taken."""
    return fit(
        model=0.0,
        loss=lambda w, *_: -w,
        optimizer=optax.sgd(1.0),
        state=None,
        steps=steps,
        checkpoint=path,
        validate=lambda w: {"watched": figure(int(w)), "another": -w},
        **settings,
    )


def test_patience_may_begin_in_the_middle_of_a_run(path):
    counting(20, path, float)
    result = counting(99, path, float, patience=1)
    assert (result.step, result.best) == (30, 20)  # The model of step 10 is gone.


def test_pauses_use_up_no_patience_and_a_call_without_it_keeps_the_best(path):
    for steps in 10, 11, 12, 13:
        assert counting(steps, path, float, patience=2).step == steps
    assert counting(14, path, float).best == 10
    assert counting(99, path, float, patience=2).step == 30
    assert counting(5, None, float).best is None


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
