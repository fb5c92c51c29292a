"""A digest of a kernel's source, so that a record does not outlive the code that it tried."""

import ast
import hashlib
from collections.abc import Container, Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[3]  # The folder that holds `cells`.


@cache
def source_digest(module: str) -> str:
    """Of `module` and all that it imports from `cells`, directly or not."""
    files, sources, waiting = _modules(ROOT), {}, [module]
    while waiting:
        if (name := waiting.pop()) not in sources and name in files:
            sources[name] = files[name].read_text(encoding="utf-8")  # Line endings become "\n".
            waiting += _imports(sources[name], files)
    return hashlib.sha256("\0".join(map(sources.__getitem__, sorted(sources))).encode()).hexdigest()


def _imports(source: str, modules: Container[str]) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def _modules(root: Path) -> dict[str, Path]:
    return {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / "cells").rglob("*.py")
    }
