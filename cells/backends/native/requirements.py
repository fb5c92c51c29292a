"""What the kernel needs of the machine and of the installed libraries.

LLVM ends the process if it cannot link a function, and XLA's structures are read by their offsets,
so all of this is checked before anything is compiled.
"""

from functools import cache

from cells.backends.native import ffi_layout, system

OLDEST_LLVMLITE = 0, 45


@cache
def unmet() -> str | None:
    """Why no kernel can run in this process, if none can."""
    if not (system.IS_X86 or system.IS_ARM):
        return "the CPU kernel needs an x86-64 or a 64-bit Arm processor"
    if missing := system.missing_functions():
        return f"the CPU kernel needs the C library's {', '.join(missing)}"
    return _unmet_by_llvmlite() or ffi_layout.mismatch()


def _unmet_by_llvmlite() -> str | None:
    try:
        import llvmlite.binding
    except (ImportError, OSError) as error:
        return f"the CPU kernel needs llvmlite, which did not load ({error})"
    if tuple(map(int, llvmlite.__version__.split(".")[:2])) < OLDEST_LLVMLITE:
        oldest = ".".join(map(str, OLDEST_LLVMLITE))
        return f"the CPU kernel needs llvmlite {oldest} or later, not {llvmlite.__version__}"
    try:
        llvmlite.binding.check_jit_execution()
    except OSError as error:
        return f"the CPU kernel needs memory that it may execute ({error})"
    return None
