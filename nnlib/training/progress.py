"""A bar in terminals and notebooks, and a line at each report, which also suits a log file."""

import statistics
import sys

from nnlib.training.history import History
from nnlib.training.interrupts import is_interactive


class Progress:
    def __init__(self, history: History, steps: int, *, shown: bool) -> None:
        self._history, self._steps, self._bar = history, steps, None
        self._reported = done = len(history.loss)
        if shown:
            from tqdm.auto import tqdm

            hidden = done >= steps or not (is_interactive() or sys.stderr.isatty())
            self._bar = tqdm(total=max(steps, done), initial=done, unit="step", disable=hidden)

    def advance(self) -> None:
        loss = self._history.loss
        if self._bar is not None and not self._bar.disable and loss:
            self._bar.set_postfix_str(f"loss {statistics.fmean(loss[-32:]):.4g}", refresh=False)
            self._bar.update(len(loss) - self._bar.n)

    def report(self) -> None:
        """The training metrics' means since the last report, and this step's validation."""
        history, step = self._history, len(self._history.loss)
        each_step = [("loss", history.loss), *history.aux.items()]
        since = [(f"training {name}", values[self._reported :]) for name, values in each_step]
        metrics = [(name, sum(values) / len(values)) for name, values in since if values]
        metrics += [(name, at[step]) for name, at in history.validation.items() if step in at]
        self._reported = step
        self.say(
            "".join(f"{name} {value:.5g}, " for name, value in metrics) + f"{history.seconds:.0f} s"
        )

    def say(self, text: str) -> None:
        if self._bar is not None:
            self._bar.write(f"step {len(self._history.loss):,} of {self._steps:,}: {text}")
            sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
