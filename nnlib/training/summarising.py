"""A model as a table."""

import math

from jaxtyping import PyTree

from cells.checks import Unmet, describe, is_key, naming_errors
from nnlib.layers.layer import Layer
from nnlib.training import paths


class Table(str):
    """Text that a prompt or a notebook shows without quotes."""

    __repr__ = str.__str__


@naming_errors
def summary(model: PyTree) -> str:
    """A table of the layers and arrays in `model`, with their shapes and parameter counts.

    Names are those that `nn.fit(frozen=...)` and `nn.load(under=...)` take. Only shapes are read,
    so the result of `jax.eval_shape` will do.

    >>> nn.summary({"output": nn.Linear.init(jax.random.key(0), 500, 2), "scale": jnp.ones(2)})
    Name             Layer or shape   Parameters
    output           Linear                1,002
      output/weight  float32[500, 2]       1,000
      output/bias    float32[2]                2
    scale            float32[2]                2
    Total            4.0 kB                1,004
    """
    arrays = _arrays(model)
    if not arrays:
        raise Unmet("a model that holds arrays", f"{model!r:.60}", TypeError)
    rows = [("Name", "Layer or shape", "Parameters")]
    layers: list[str] = []  # Those around the current node.
    for path, value, keys in paths.walk(model):
        layers = [layer for layer in layers if paths.is_within(path, layer)]
        name = "  " * len(layers) + (path[1:] or "(model)")
        if isinstance(value, Layer):
            rows.append((name, type(value).__name__, _count(_arrays(value))))
            layers.append(path)
        elif keys is None and _is_array(value):
            rows.append((name, describe(value), _count([value])))
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    rows.append(("Total", _in_units(size), _count(arrays)))

    left, middle, right = (max(map(len, column)) for column in zip(*rows, strict=True))
    return Table("\n".join(f"{a:{left}}  {b:{middle}}  {c:>{right}}" for a, b, c in rows))


def _is_array(value: PyTree) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not is_key(value)


def _arrays(tree: PyTree) -> list[PyTree]:
    return [node.value for node in paths.walk(tree) if node.keys is None and _is_array(node.value)]


def _count(arrays: list[PyTree]) -> str:
    return f"{sum(math.prod(array.shape) for array in arrays):,}"


def _in_units(size: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
