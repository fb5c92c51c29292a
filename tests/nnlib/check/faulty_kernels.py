"""`python -m nnlib.check` on two small cases, with kernels that go wrong in each way.

A child process imports this script again, and so gets the same kernels.
"""

import multiprocessing
import resource
import signal
import sys
import threading
from types import SimpleNamespace

import jax

from cells.backends import choice, xla
from nnlib.check import command
from nnlib.check.cases import Case


def kernel(forward=xla.forward, backward=xla.backward, reason=None):
    return SimpleNamespace(
        tune=xla.tune, forward=forward, backward=backward, unsupported_reason=lambda *_: reason
    )


def with_wrong_state_gradient(*arguments):
    *right, d_state = xla.backward(*arguments)
    return *right, jax.tree.map(lambda d: 1.001 * d, d_state)


def crash(*_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def hang(*_):
    threading.Event().wait()


def fail(*_):
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")


FAULTY = {
    "differs": kernel(backward=with_wrong_state_gradient),
    "crashes": kernel(crash),
    "hangs": kernel(hang),
    "raises": kernel(fail),
    "refuses": kernel(reason="it needs another processor"),
}
CASES = [Case("gru", "float32", 5, 3, 4), Case("lstm", "float32", 3, 2, 4, timed=True)]

if __name__ in ("__main__", "__mp_main__"):  # Not when pytest looks here for doctests.
    choice.BACKENDS.update(FAULTY)
    choice.KERNELS["cpu"] += FAULTY
    command.cases_for = lambda _: CASES

if __name__ == "__main__":
    status = command.main()
    assert not multiprocessing.active_children()
    sys.exit(status)
