"""Deferring Ctrl-C and SIGTERM while a run's state is half updated."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt. Python's and IPython's both set `sys.ps1`."""
    return hasattr(sys, "ps1")


class DeferredInterrupts:
    """Inside a `with` block of this, the first interrupt waits for the end. A second does not."""

    def __init__(self) -> None:
        self._deferring = False
        self._pending: BaseException | None = None

    @contextlib.contextmanager
    def listening(self, *, sigterm: bool) -> Iterator[None]:
        """With `sigterm`, that signal raises `SystemExit`, so that there is time to save."""
        defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        # Only the main thread gets signals, and a handler of the caller's own stays in place.
        ours = {
            number: default
            for number, default in defaults.items()
            if threading.current_thread() is threading.main_thread()
            and signal.getsignal(number) is default
            and (sigterm or number != signal.SIGTERM)
        }
        for number in ours:
            signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number in ours:
                signal.signal(number, defaults[number])  # type: ignore[arg-type]

    def __enter__(self) -> None:
        self._deferring = True

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._deferring = False
        pending, self._pending = self._pending, None
        if pending and not failure:
            raise pending

    def _handle(self, number: int, _: FrameType | None) -> None:
        # Shells report a process that a signal ended with this status.
        interrupt = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if self._pending or not self._deferring:
            raise interrupt
        self._pending = interrupt
