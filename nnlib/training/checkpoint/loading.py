"""Reading a file into a tree of a given form, or of the form that it describes."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar, overload

import jax
from jaxtyping import PyTree

from cells.checks import Unmet, describe, naming_errors
from nnlib.training import files, paths
from nnlib.training.checkpoint import containers, leaves, versions
from nnlib.training.checkpoint.tensor_file import Damaged

Tree = TypeVar("Tree")


@overload
def load(path: files.PathLike, like: None = None, *, under: str = "") -> PyTree: ...
@overload
def load(path: files.PathLike, like: Tree, *, under: str = "") -> Tree: ...
@naming_errors
def load(path: files.PathLike, like: PyTree = None, *, under: str = "") -> PyTree:
    """Read what `save` or `fit` wrote. No code from the file is run.

    Without `like`, nnlib's layers and plain containers come back as they were, and an object of
    any other class as a dict. With `like`, the result has its classes. Paths, shapes, dtypes and
    settings must then match, except that settings such as `dropout` and `remat` come from `like`.
    `like` may hold `jax.ShapeDtypeStruct`s, as `jax.eval_shape` returns.

    `under` picks one branch: the model in a checkpoint of `fit` is `load(path, under="model")`.
    A damaged file, or one that does not match, is a `ValueError`.
    """
    if not isinstance(under, str):
        raise Unmet('under to be a path such as "model/embed"', repr(under), TypeError)
    branch = paths.as_branch(under)
    file = Checkpoint(files.as_path("path", path), branch)
    return file.rebuild(branch) if like is None else file.restore(like, branch)


class Checkpoint:
    """A file of which one branch, by default the whole, has been read and found undamaged."""

    def __init__(self, path: Path, branch: str = "") -> None:
        self.path, self._classes = path, containers.own_classes()
        self.version, self.entries, tensors = versions.read(path, branch)
        with versions.reporting_damage(path):
            self._leaves = {
                name: leaves.decode(name, entry, tensors.get(name))
                for name, entry in self._within(branch).items()
                if not containers.is_container(entry)
            }

    def has(self, branch: str) -> bool:
        return any(paths.is_within(name, branch) for name in self.entries)

    def rebuild(self, branch: str) -> PyTree:
        """The branch in the form that the file describes."""
        entries = self._within(branch)
        if self.version == "1":
            entries = _with_dicts(entries, branch)
        if branch not in entries or (branch and not self.has(branch)):
            names = list(dict.fromkeys(name.split("/")[1] for name in self.entries if "/" in name))
            raise Unmet(f"under to name a branch of {self.path}, such as {names[:9]}", repr(branch))
        children = collections.defaultdict(list)
        for name in entries:
            if name != branch:
                children[paths.split(name)[0]].append(name)
        with versions.reporting_damage(self.path):
            if not children.keys() <= entries.keys() - self._leaves.keys():
                raise Damaged("a part of its tree has no container")
            return self._build(branch, entries, children, in_layer=False)

    def restore(self, like: Tree, branch: str, *, check_dtypes: bool = True) -> Tree:
        """The branch in the form of `like`."""
        nodes: dict[str, paths.Node] = {}
        for node in paths.walk(like, branch):
            if nodes.setdefault(node.path, node) is not node:
                raise Unmet("a path of its own for each part of like", f"two at {node.path}")
        if faults := list(self._differences(nodes, branch, check_dtypes)):
            more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
            hint = ' For the model of a run, pass under="model".'
            raise ValueError(
                f"{self.path} does not match the given tree: {'; '.join(faults[:4])}{more}."
                + (hint if not branch and "/history/loss" in self.entries else "")
            )
        # The order of a vocabulary is data, so a dict takes the file's.
        order = {name: place for place, name in enumerate(self.entries)}
        built: dict[str, PyTree] = {}
        for name, value, keys in reversed(nodes.values()):
            if keys is None:
                built[name] = leaves.place(name, self.entries[name], self._leaves[name], value)
                continue
            names = [paths.join(name, key) for key in keys]
            tree = paths.with_children(value, [built.pop(child) for child in names])
            if type(tree) is dict:
                places = dict(zip(tree, (order.get(n, len(order)) for n in names), strict=True))
                tree = {key: tree[key] for key in sorted(tree, key=places.__getitem__)}
            built[name] = tree
        # Version 1 kept no order, and has always come back in JAX's.
        return jax.tree.map(lambda x: x, built[branch]) if self.version == "1" else built[branch]

    def _build(
        self, name: str, entries: versions.Entries, children: dict[str, list[str]], in_layer: bool
    ) -> PyTree:
        entry = entries[name]
        if name in self._leaves:
            return leaves.place(name, entry, self._leaves[name])
        if in_layer and entry["kind"] == "object":  # A layer cannot run with a dict there.
            raise containers.needs_like(name)
        in_layer = in_layer or containers.is_layer(entry, self._classes)
        parts = {
            paths.split(child)[1]: self._build(child, entries, children, in_layer)
            for child in children[name]
        }
        return containers.decode(name, entry, parts, self._classes)

    def _differences(
        self, nodes: dict[str, paths.Node], branch: str, check_dtypes: bool
    ) -> Iterator[str]:
        wanted = {name: node.value for name, node in nodes.items() if node.keys is None}
        found = {name: x for name, x in self._leaves.items() if paths.is_within(name, branch)}
        for name, node in nodes.items():
            if node.keys is not None and name in self.entries:
                yield from containers.differences(self.entries[name], node, self._classes)
        yield from (f"it lacks {name}" for name in wanted if name not in found)
        yield from (f"it also has {name}" for name in found if name not in wanted)
        for name, leaf in wanted.items():
            if name in found and not leaves.fits(found[name], leaf, check_dtype=check_dtypes):
                yield f"its {name} is {describe(found[name]):.60}, not {describe(leaf):.60}"

    def _within(self, branch: str) -> versions.Entries:
        return {name: e for name, e in self.entries.items() if paths.is_within(name, branch)}


def _with_dicts(entries: versions.Entries, branch: str) -> versions.Entries:
    """Version 1 stores no containers, so each is taken for a dict."""
    versions.check_limits(entries)
    whole: versions.Entries = {branch: {"kind": "dict"}}
    for name, entry in entries.items():
        whole[name] = entry
        while (name := paths.split(name)[0]) not in whole and paths.is_within(name, branch):
            whole[name] = {"kind": "dict"}
        versions.check_size(len(whole), 0)
    return whole
