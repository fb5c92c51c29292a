"""Every public name has a docstring, and a place on the reference page."""

import importlib
import inspect
import re
from pathlib import Path

import cells
import nnlib as nn

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (nn, nn.optim, cells)
    for name, value in vars(module).items()
    if not name.startswith("_") and not inspect.ismodule(value)
}


def test_the_reference_lists_every_public_name():
    names = re.findall(r"automodule:: (\S+)", PAGE.read_text(encoding="utf-8"))
    modules = map(importlib.import_module, names)
    listed = [id(getattr(module, name)) for module in modules for name in module.__all__]
    assert not [name for name, value in PUBLIC.items() if id(value) not in listed]


def test_every_public_name_and_method_has_a_docstring():
    methods = {
        f"{name}.{member}": method
        for name, owner in PUBLIC.items()
        if inspect.isclass(owner)
        for member, method in inspect.getmembers(owner)
        if member == "__call__" or not member.startswith("_")
        if inspect.isfunction(method) or inspect.ismethod(method)
    }

    def is_documented(name, value):
        # Without a docstring, a dataclass or a named tuple gets its signature as one.
        return value.__doc__ and not value.__doc__.startswith(name.split(".")[-1] + "(")

    assert not [
        name for name, value in (PUBLIC | methods).items() if not is_documented(name, value)
    ]
