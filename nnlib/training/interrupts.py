"""Keeping Ctrl-C out of the moments when a run is in neither its old nor its new state."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt. Python's and IPython's both set `sys.ps1`."""
    return hasattr(sys, "ps1")


class Shield:
    """Inside `with shield:`, an interrupt waits for the end of the block. A second does not."""

    def __init__(self) -> None:
        self._up = self._waiting = self.broken = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread gets signals, and a handler of the caller's own stays in place.
        ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if ours:
            signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def __enter__(self) -> None:
        self._up = True

    def __exit__(self, failure: Any, *_: Any) -> None:
        self._up, self.broken = False, failure is not None
        if self._waiting and not self.broken:
            self._waiting = False
            raise KeyboardInterrupt

    def _handle(self, *_: Any) -> None:
        if self._waiting or not self._up:
            raise KeyboardInterrupt
        self._waiting = True
