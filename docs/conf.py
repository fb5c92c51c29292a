"""Sphinx's settings, for `make docs`. The README is the front page, and its links are the menu."""

import ast
import inspect
import re
import textwrap

project = html_title = "nnlib"
root_doc, include_patterns = "README", ["README.md", "CHANGELOG.md", "docs/*.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright, html_copy_source = "furo", False, False
myst_heading_anchors = 3

default_role = "literal"  # So `this` is code in a docstring, as it is in Markdown.
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
autodoc_class_signature = "separated"
autodoc_default_options = {
    "members": True,
    "special-members": "__call__",
    "inherited-members": "tuple",
    # The last six are for nnlib's other modules to call.
    "exclude-members": "__init__, __new__, batch_of, weigh, run, pullback, record, equations",
}
napoleon_use_ivar = True
python_maximum_signature_line_length = 100


def add_menu(app, name, source):
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((.*?\.md)\)", source[0], re.MULTILINE)
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def mark_formulas(app, what, name, value, options, lines):
    """An indented block after an empty line is code in Markdown, and would be a quotation here."""
    marked = re.sub(
        r"^(\S.*)\n\n(?=    )", r"\1\n\n.. code-block:: text\n\n", "\n".join(lines), flags=re.M
    )
    lines[:] = marked.split("\n")


def source_of(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def signature_as_written(app, what, name, value, options, signature, result):
    """Evaluated, each annotation would be a long union of JAX's private classes."""
    if what not in ("function", "method"):
        return None
    node = source_of(inspect.unwrap(value))
    arguments = re.sub(r"^(self|cls)(, )?(/, )?", "", ast.unparse(node.args))
    return f"({arguments})", ast.unparse(node.returns).strip("'")


def list_fields(app, what, name, value, options, lines):
    if what != "class":
        return
    ours = [each for each in value.__mro__[::-1] if each.__module__.startswith(("nnlib", "cells"))]
    nodes = [node for each in ours for node in source_of(each).body]
    fields = {n.target.id: ast.unparse(n.annotation) for n in nodes if isinstance(n, ast.AnnAssign)}
    shown = [f"* `{field}: {kind}`" for field, kind in fields.items() if "ClassVar" not in kind]
    lines += ["", ".. rubric:: Fields", "", *shown, ""] if shown else []


def hide_generated(app, what, name, value, skip, options):
    """A named tuple's fields describe themselves only as "Alias for field number 0"."""
    return True if (value.__doc__ or "").startswith("Alias for field") else None


def setup(app):
    app.connect("source-read", add_menu)
    app.connect("autodoc-process-docstring", mark_formulas, priority=400)  # Before napoleon.
    app.connect("autodoc-process-docstring", list_fields, priority=600)
    app.connect("autodoc-process-signature", signature_as_written)
    app.connect("autodoc-skip-member", hide_generated)
