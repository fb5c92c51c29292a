"""All that the kernels need to know about a processor's architecture and an operating system."""

import ctypes
import platform
import sys
from typing import NamedTuple


class Call(NamedTuple):
    """A function of LLVM's or of the system's, with arguments that are 32-bit integers."""

    name: str
    arguments: tuple[int, ...] = ()


IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

# A short delay in a spinning loop. Arm's `yield` does nothing on most cores.
PAUSE = Call("llvm.aarch64.isb", (15,)) if IS_ARM else Call("llvm.x86.sse2.pause")
# Windows cannot sleep for less than a millisecond.
GIVE_UP_THE_CORE = Call("SwitchToThread") if sys.platform == "win32" else Call("usleep", (20,))

C_FUNCTIONS = ["calloc", "cosf", "fmaf", "free", "memcpy", "memset", "sinf", GIVE_UP_THE_CORE.name]
if sys.platform == "linux":
    C_FUNCTIONS.append("madvise")


def missing_functions() -> list[str]:
    names = ["ucrtbase", "kernel32"] if sys.platform == "win32" else [None]
    libraries = [ctypes.CDLL(name) for name in names]
    return [name for name in C_FUNCTIONS if not any(hasattr(each, name) for each in libraries)]
