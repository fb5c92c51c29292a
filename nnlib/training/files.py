"""Replacing a file so that a crash or a full disk leaves the old one."""

import contextlib
import glob
import os
import secrets
import shutil
import tempfile
from pathlib import Path


def check_writable(path: Path) -> None:
    """Make the folder, and raise now the `OSError` that writing `path` would raise later."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def replace(path: Path, data: bytes) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A killed writer leaves its draft. Each has its own name, so that two writers never mix.
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 16}.partial"):
        draft.unlink(missing_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, draft)
            file.write(data)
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
