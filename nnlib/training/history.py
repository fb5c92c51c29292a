"""What a run has measured, and its plot."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from nnlib.training.files import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(eq=False, repr=False)
class History:
    """What a run has measured, over all the calls of `fit` that shared its checkpoint.

    `loss[step]` is the loss at that step, and `aux[name][step]` a metric that the loss returned
    with it, or NaN where it returned none. `validation[name][steps]` is a metric measured after
    that many steps. `seconds` counts the time spent in `fit`.
    """

    loss: list[float] = dataclasses.field(default_factory=list)
    validation: dict[str, dict[int, float]] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    aux: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def record(self, loss: SupportsFloat, aux: Mapping[str, SupportsFloat]) -> None:
        """Add one step."""
        for name in aux:
            if name not in self.aux:
                self.aux[name] = [math.nan] * len(self.loss)
        for name, values in self.aux.items():
            values.append(float(aux.get(name, math.nan)))
        self.loss.append(float(loss))

    def __repr__(self) -> str:
        last = {"loss": self.loss[-1]} if self.loss else {}
        last |= {name: metrics[max(metrics)] for name, metrics in self.validation.items()}
        metrics = "".join(f", {name} {value:.4g}" for name, value in last.items())
        return f"History({len(self.loss):,} steps in {self.seconds:.1f} s{metrics})"

    def plot(self, path: PathLike | None = None) -> "Axes":
        """Draw the loss and, beside it, each other metric. Returns the loss's `Axes`.

        With `path`, the picture goes to that file and not to the screen. It needs matplotlib.
        """
        try:
            from matplotlib import pyplot, ticker
        except ImportError as error:
            raise ImportError("History.plot needs matplotlib: pip install matplotlib") from error

        each_step = [self.loss, *self.aux.values()]
        names = [*(f"training {name}" for name in ("loss", *self.aux)), *self.validation]
        panels = len(names)
        figure, (axes,) = pyplot.subplots(
            1, panels, figsize=(4.5 * panels, 3.2), layout="constrained", squeeze=False, sharex=True
        )
        steps, window = np.arange(len(self.loss)), len(self.loss) // 50
        for panel, values in zip(axes, each_step, strict=False):
            panel.plot(steps, values, alpha=0.3 if window > 1 else 1, label="each step")
            if window > 1:
                middles, means = _moving_mean(steps, window), _moving_mean(values, window)
                panel.plot(middles, means, color="C0", label=f"mean of {window} steps")
                panel.legend(loc="upper right")
        for panel, metrics in zip(axes[len(each_step) :], self.validation.values(), strict=True):
            panel.plot(list(metrics), list(metrics.values()), "o-", color="C1", markersize=4)
        for panel, name in zip(axes, names, strict=True):
            panel.set_title(name, parse_math=False, usetex=False)
            panel.set_xlabel("step")
            panel.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
            panel.grid(alpha=0.3)
        if path is not None:
            pyplot.close(figure)
            figure.savefig(
                os.path.expanduser(path) if isinstance(path, str | os.PathLike) else path
            )
        return axes[0]


def _moving_mean(values: ArrayLike, window: int) -> np.ndarray:
    """NaN only in the windows that hold a value that is not finite."""

    def sums(terms: np.ndarray) -> np.ndarray:
        totals = np.cumsum(np.append(0.0, terms))
        return totals[window:] - totals[:-window]

    finite = np.isfinite(values)
    return np.where(sums(~finite), np.nan, sums(np.where(finite, values, 0)) / window)
