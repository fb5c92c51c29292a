"""What a run has measured, and its plot."""

import dataclasses
import os
from typing import Any

import numpy as np


@dataclasses.dataclass(eq=False, repr=False)
class History:
    """The whole run, earlier sittings included.

    `loss[step]` is the loss on `batches(step)`. `validation[name][steps]` is a figure measured
    after that many steps. `seconds` counts the time spent in `fit`.
    """

    loss: list[float] = dataclasses.field(default_factory=list)
    validation: dict[str, dict[int, float]] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0

    def __repr__(self) -> str:
        last = {"loss": self.loss[-1]} if self.loss else {}
        last |= {name: figures[max(figures)] for name, figures in self.validation.items()}
        figures = "".join(f", {name} {value:.4g}" for name, value in last.items())
        return f"History({len(self.loss):,} steps in {self.seconds:.1f} s{figures})"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the loss and, beside it, each validation figure. Returns the loss's `Axes`.

        With `path`, the picture goes to that file and not to the screen.
        """
        try:
            from matplotlib import pyplot, ticker
        except ImportError as error:
            raise ImportError("History.plot needs matplotlib: pip install matplotlib") from error

        panels = 1 + len(self.validation)
        figure, (axes,) = pyplot.subplots(
            1, panels, figsize=(4.5 * panels, 3.2), layout="constrained", squeeze=False, sharex=True
        )
        steps, window = np.arange(len(self.loss)), len(self.loss) // 50
        axes[0].plot(steps, self.loss, alpha=0.3 if window > 1 else 1, label="each step")
        if window > 1:
            middles = _moving_mean(steps, window)
            label = f"mean of {window} steps"
            axes[0].plot(middles, _moving_mean(self.loss, window), color="C0", label=label)
            axes[0].legend(loc="upper right")
        for panel, figures in zip(axes[1:], self.validation.values(), strict=True):
            panel.plot(list(figures), list(figures.values()), "o-", color="C1", markersize=4)
        for panel, name in zip(axes, ["training loss", *self.validation], strict=True):
            panel.set_title(name, parse_math=False, usetex=False)
            panel.set_xlabel("step")
            panel.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
            panel.grid(alpha=0.3)
        if path is not None:
            pyplot.close(figure)
            figure.savefig(path)
        return axes[0]


def _moving_mean(values: Any, window: int) -> np.ndarray:
    sums = np.cumsum(np.append(0.0, values))
    return (sums[window:] - sums[:-window]) / window
