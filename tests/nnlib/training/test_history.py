import numpy as np
import pytest

import nnlib as nn


def test_the_plot_shows_the_metrics_and_takes_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    name = r"cost in $\nosuch$"
    history = nn.History([2.0 * step for step in range(200)], {name: {100: 3.0, 200: 1.0}})
    loss, validation = history.plot(tmp_path / "plot.png").figure.axes

    each, mean = loss.lines
    assert list(each.get_ydata()) == history.loss
    np.testing.assert_allclose(mean.get_ydata(), 2 * mean.get_xdata())  # A line is its own mean.
    assert validation.lines[0].get_xydata().tolist() == [[100, 3], [200, 1]]
    assert validation.get_title() == name
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_metric_that_began_late_is_plotted_from_there(tmp_path):
    pytest.importorskip("matplotlib")
    history = nn.History()
    for step in range(100):
        history.record(1.0, {"accuracy": 0.5} if step >= 50 else {})
    _, panel = history.plot(tmp_path / "plot.png").figure.axes
    assert panel.get_title() == "training accuracy"
    np.testing.assert_array_equal(panel.lines[1].get_ydata(), [np.nan] * 50 + [0.5] * 49)


def test_the_repr_is_short():
    history = nn.History([0.5] * 5000, {"accuracy": {10: 0.1, 5000: 0.9}}, 2.0)
    assert repr(history) == "History(5,000 steps in 2.0 s, loss 0.5, accuracy 0.9)"
