"""Writing a pytree to a file."""

from jaxtyping import PyTree

from cells.checks import Unmet, naming_errors
from nnlib.training import files, paths
from nnlib.training.checkpoint import containers, leaves, versions


@naming_errors
def save(path: files.PathLike, tree: PyTree) -> None:
    """Write a pytree of layers, arrays, PRNG keys, numbers and strings to one safetensors file.

    The file is replaced atomically: after a crash or a full disk it is the old one or the new one.
    Leaves are stored under their paths, such as `/encoder/weight`, and layers with their settings.
    A missing folder is made. `load` reads the file back.
    """
    files.replace(files.as_path("path", path), encode(tree))


def encode(tree: PyTree) -> list[bytes | memoryview]:
    """The bytes of the file that holds `tree`."""
    entries: versions.Entries = {}
    tensors: versions.Tensors = {}
    classes, count = containers.own_classes(), 1
    for node in paths.walk(tree):
        if node.path in entries:
            raise Unmet("a path of its own for each part of the tree", f"two at {node.path}")
        if node.keys is None:
            entries[node.path], tensor = leaves.encode(node.path, node.value)
            if tensor is not None:
                tensors[node.path] = tensor
        else:
            count += len(node.keys)
            versions.check_size(count, node.path.count("/") + bool(node.keys))
            entries[node.path] = containers.encode(node, classes)
    return versions.write(entries, tensors)
