"""Running a generator in a process of its own, so that a hang or a fault harms nothing."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

Item = TypeVar("Item")
SECONDS_TO_START = 300  # Imports from a network drive can be slow.
SECONDS_TO_END = 10  # A process that waits inside a driver may outlast even SIGKILL.


class ChildFailed(Exception):
    """The child raised an error, died or hung."""


def in_child(work: Callable[[], Iterator[Item]], timeout: float) -> Generator[Item, None, None]:
    """What `work()` yields. Each item may take `timeout` seconds."""
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, sender), daemon=True)
    child.start()
    sender.close()

    def receive(seconds: float) -> Item | ChildFailed | None:
        try:
            if not receiver.poll(seconds):
                raise ChildFailed(f"no answer in {seconds:g} seconds")
            return receiver.recv()
        except (EOFError, BrokenPipeError):
            child.join(SECONDS_TO_END)
            raise ChildFailed(f"the process died ({_describe_exit(child.exitcode)})") from None

    try:
        receive(SECONDS_TO_START)
        while (item := receive(timeout)) is not None:
            if isinstance(item, ChildFailed):
                raise item
            yield item
    finally:
        child.kill()
        child.join(SECONDS_TO_END)
        receiver.close()


def _serve(work: Callable[[], Iterator[object]], sender: Connection) -> None:
    """None marks the start and the end."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Others may be using the GPU.
    os.dup2(2, 1)  # The parent's output is the report alone.
    sender.send(None)
    try:
        for item in work():
            sender.send(item)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).partition("\n")[0]
        sender.send(ChildFailed(f"{type(error).__name__}: {first_line:.300}"))
    else:
        sender.send(None)


def _describe_exit(code: int | None) -> str:
    return f"{signal.strsignal(-code)}" if code and code < 0 else f"exit status {code}"
