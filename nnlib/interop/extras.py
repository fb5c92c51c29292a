"""The packages of the `onnx` extra, which are slow to import and may be absent."""

import importlib
from types import ModuleType


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"This needs the {name} package: pip install {name}") from error
