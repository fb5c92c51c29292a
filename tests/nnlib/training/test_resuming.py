"""However a run ends, its checkpoint holds a good state, and resuming gives the same bits."""

import inspect
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from small_run import MODEL, assert_same_run, batches, fit, loss

import nnlib as nn


def at_step(when, action):
    """The usual batches, except that `action` runs at one step, and may replace its batch."""
    return lambda step: np.float32(action() or batches(step)) if step == when else batches(step)


def test_slices_equal_one_run(whole, path):
    for steps in 7, 20, 30:
        result = fit(steps=steps, checkpoint=path, validate=lambda model: {"é/~": model["w"][0]})
    assert_same_run(result, whole)
    metrics = result.history.validation["é/~"]
    assert metrics == whole.history.validation["validation"] | {7: metrics[7]}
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
        assert caught[0].filename == inspect.getfile(fit)  # The caller of `nn.fit`.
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


def test_the_history_keeps_the_losss_metrics_across_a_resume(whole, path, capsys):
    def with_metrics(model, batch, key, state):
        return *loss(model, batch, key, state), {"batch": batch, "is two": batch == 2}

    fit(checkpoint=path, steps=4)
    for steps in 13, 30:
        result = fit(checkpoint=path, steps=steps, loss=with_metrics, has_aux=True)
    assert_same_run(result, whole)
    expected = [np.nan] * 4 + [step % 3 for step in range(4, 30)]
    np.testing.assert_array_equal(result.history.aux["batch"], expected)
    assert result.history.aux["is two"][4:] == [n == 2 for n in expected[4:]]
    assert "training batch 1.1, training is two 0.4," in capsys.readouterr().out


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
