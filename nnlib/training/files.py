"""Replacing a file so that a crash, a full disk or another writer leaves a whole one."""

import contextlib
import glob
import hashlib
import io
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from cells.checks import Unmet

PathLike = str | os.PathLike[str]
_BLOCK = 4 << 20


def as_path(name: str, path: PathLike) -> Path:
    """With `~` expanded, and absolute, so that changing folders later does not move it."""
    if not isinstance(path, str | os.PathLike):
        raise Unmet(f"{name} to be a file's path", f"{path!r:.60}", TypeError)
    return Path(os.path.expanduser(path)).absolute()


def check_writable(path: Path) -> None:
    """Make the folder, and raise now the `OSError` that writing `path` would raise later."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def locked(path: Path, purpose: str, *, timeout: float = -1) -> Iterator[bool]:
    """Keep out other threads and processes that lock `path` for this purpose.

    Yields False where no lock can be had, as in a read-only folder. Raises `TimeoutError` if
    another holds it for `timeout` seconds. The system frees the lock of a killed process.
    """
    import filelock

    path = path.resolve()
    marker = path.with_name(f"{_hidden_prefix(path)}.{purpose}.lock")
    lock = filelock.FileLock(marker)
    try:
        lock.acquire(timeout, poll_interval=0.005)
    except filelock.Timeout:
        raise
    except OSError:
        pass
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            # Safe while it is held: a waiter that then locks the removed file sees so, and retries.
            with contextlib.suppress(OSError):
                marker.unlink()
            lock.release()


def replace(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a draft beside `path`, sync it, and rename it to `path`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path, "save") as is_locked:
        if is_locked:  # Then any draft is that of a killed writer.
            for draft in path.parent.glob(
                f"{glob.escape(_hidden_prefix(path))}.{'[0-9a-f]' * 16}.partial"
            ):
                with contextlib.suppress(OSError):
                    draft.unlink()
        # A name of its own, so that even writers without a lock never mix.
        draft = path.with_name(f"{_hidden_prefix(path)}.{secrets.token_hex(8)}.partial")
        try:
            with draft.open("xb") as file:
                if path.is_file():
                    shutil.copymode(path, draft)
                _write(file, chunks)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    # Make the new name survive a power cut, on systems that can sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _hidden_prefix(path: Path) -> str:
    """The start of the names of the files beside `path`, which must fit in 255 bytes too."""
    name = os.fsencode(path.name)
    return f".{path.name if len(name) <= 100 else hashlib.sha256(name).hexdigest()}"


def _write(file: io.BufferedWriter, chunks: Iterable[bytes | memoryview]) -> None:
    """Have the disk start on each block while the next is copied, so the sync has little left."""
    started = written = 0
    for chunk in chunks:
        for start in range(0, len(chunk), _BLOCK):
            written += file.write(chunk[start : start + _BLOCK])
            if written - started >= _BLOCK and hasattr(os, "posix_fadvise"):
                with contextlib.suppress(OSError):  # On Linux, this advice starts the writing.
                    os.posix_fadvise(
                        file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED
                    )
                started = written
