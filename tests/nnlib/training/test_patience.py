"""Stopping early, and keeping the best model."""

import warnings

import numpy as np
import optax
from hypothesis import given
from hypothesis import strategies as st
from small_run import fit

import nnlib as nn


def counting(steps, path, metric, **settings):
    """A run whose one weight is the number of steps taken."""
    return fit(
        model=0.0,
        loss=lambda w, *_: -w,
        optimizer=optax.sgd(1.0),
        state=None,
        steps=steps,
        checkpoint=path,
        validate=lambda w: {"watched": metric(int(w)), "another": -w},
        **settings,
    )


@given(
    st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.0, np.nan]), min_size=8, max_size=8),
    st.integers(1, 3),
    st.integers(1, 7),
)
def test_patience_stops_at_the_same_step_with_the_same_best_after_a_resume(
    tmp_path_factory, metrics, patience, first_slice
):
    lowest, best, waited, stop = np.inf, None, 0, 8
    for step, metric in enumerate(metrics, 1):
        lowest, best, waited = (metric, step, 0) if metric < lowest else (lowest, best, waited + 1)
        if waited == patience:
            stop = step
            break

    path = tmp_path_factory.mktemp("patience") / "run"
    for steps in first_slice, 8:
        with warnings.catch_warnings(action="ignore"):
            result = counting(steps, path, lambda n: metrics[n - 1], every=1, patience=patience)
    assert (result.step, result.best_step, result.finished) == (stop, best, True)
    assert result.best == best == nn.load(path).get("best")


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
