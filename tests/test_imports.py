"""Imports point one way, those inside functions too, and importing nnlib is cheap."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from child_process import run_python

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("cells", "nnlib")
    for path in (ROOT / package).rglob("*.py")
}
# Each may import only from itself and from those before it.
ORDER = ["cells"] + [
    f"nnlib.{name}"
    for name in [
        "ops",
        "pointwise",
        "layers",
        "optim",
        "interop",
        "decoding",
        "labelling",
        "training",
    ]
]


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


GRAPH = {module: set(imports(module)) & MODULES.keys() for module in MODULES}


def test_no_module_imports_itself_by_any_route():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_packages_import_only_those_below_them():
    def level(module):
        return next((n for n, name in enumerate(ORDER) if module.startswith(name)), len(ORDER))

    assert not [(a, b) for a in GRAPH for b in GRAPH[a] if level(b) > level(a)]


@pytest.mark.parametrize("name", ["cells.py", "cells/__init__.py"])
def test_a_users_own_cells_module_is_named(name, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("import nnlib\n")
    script = f"import sys; sys.path.append({str(ROOT)!r}); import nnlib"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"Python finds {path} first" in done.stderr


def test_importing_starts_no_device_and_loads_nothing_heavy():
    script = """
import sys, nnlib
from jax._src import xla_bridge
heavy = {"jax.experimental.pallas", "optax", "chex", "matplotlib", "torch", "onnx"}
heavy |= {"llvmlite", "tqdm"}
print(xla_bridge.backends_are_initialized(), heavy & set(sys.modules))
"""
    assert run_python("-c", script) == "False set()\n"
