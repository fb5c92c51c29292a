"""The paths of a tree's parts, such as `/encoder/weights/0/bias`.

Fields, dict keys and positions are spelled alike, so a container may change its class.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
from jaxtyping import PyTree

_PLAIN_LEAVES = str, int, float


class Node(NamedTuple):
    path: str
    value: PyTree
    keys: list[str] | None  # Of its children. None for a leaf.


def walk(tree: PyTree, path: str = "") -> Iterator[Node]:
    """Each container and leaf, parents first. Unlike JAX, this keeps the order of a dict."""
    pending = [(path, tree)]
    while pending:
        path, value = pending.pop()
        pairs = _children(value)
        yield Node(path, value, None if pairs is None else [key for key, _ in pairs])
        pending += [(join(path, key), child) for key, child in reversed(pairs or ())]


def with_children(container: PyTree, children: list[PyTree]) -> PyTree:
    """`container` with other children, given in the order of its `Node.keys`."""
    if type(container) is dict:
        return dict(zip(container, children, strict=True))
    if type(container) in (list, tuple):
        return type(container)(children)
    structure = jax.tree.structure(container, lambda part: part is not container)
    return jax.tree.unflatten(structure, children)


def leaf_paths(tree: PyTree, path: str = "") -> list[str]:
    """In the order of `jax.tree.leaves`."""
    pairs = jax.tree.leaves_with_path(tree)
    return [path + "".join(join("", _key_name(key)) for key in keys) for keys, _ in pairs]


def join(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"


def split(path: str) -> tuple[str, str]:
    """The parent's path and the last key."""
    parent, _, key = path.rpartition("/")
    return parent, key.replace("~1", "/").replace("~0", "~")


def as_branch(name: str) -> str:
    """A user's `"model/embed"` as a path."""
    return f"/{name.strip('/')}" if name.strip("/") else ""


def is_within(path: str, branch: str) -> bool:
    return path == branch or path.startswith(f"{branch}/")


def _children(tree: PyTree) -> list[tuple[str, PyTree]] | None:
    # A vocabulary has many thousands of these, and asking JAX about each would be slow.
    if type(tree) in _PLAIN_LEAVES:
        return None
    if type(tree) in (dict, list, tuple):
        items = tree.items() if type(tree) is dict else enumerate(tree)
        return [(str(key), child) for key, child in items]
    pairs = jax.tree.leaves_with_path(tree, lambda part: part is not tree)
    if pairs and not pairs[0][0]:
        return None
    return [(_key_name(key), child) for (key,), child in pairs]


def _key_name(key: object) -> str:
    return jax.tree_util.keystr((key,), simple=True)
