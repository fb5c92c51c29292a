"""Saving a pytree to one file, and loading it into a tree of the same form."""

import os
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from cells.checks import describe
from nnlib.training import files
from nnlib.training.checkpoint_format import Saved, decode, encode

Tree = TypeVar("Tree")


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Write a pytree of arrays, PRNG keys and Python numbers to one safetensors file.

    The file is replaced atomically: after a crash or a full disk it is the old one or the new one.
    Leaves are stored under their paths, such as `/encoder/weight`. Classes and settings are not.
    """
    files.replace(Path(path), encode(_named_leaves(tree)))


def load(path: str | os.PathLike[str], like: Tree, *, under: str = "") -> Tree:
    """Read what `save` or `fit` wrote, into a tree with the structure and settings of `like`.

    `like` may hold `jax.ShapeDtypeStruct`s, as `jax.eval_shape` returns. `under` picks one branch
    of the file: the model in a checkpoint of `fit` is `load(path, model, under="model")`.
    A damaged file, or one whose names, shapes or dtypes are not those of `like`, is a `ValueError`.
    """
    return Checkpoint(path).restore(like, under)


class Checkpoint:
    """A file that has been read and found undamaged."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.saved = decode(self.path.read_bytes(), str(path))

    def restore(self, like: Tree, under: str, *, check_dtypes: bool = True) -> Tree:
        prefix = f"/{under.strip('/')}" if under else ""
        wanted = _named_leaves(like, prefix)
        found = {n: s.value() for n, s in self.saved.items() if f"{n}/".startswith(f"{prefix}/")}
        faults = [f"it lacks {name}" for name in wanted if name not in found]
        faults += [f"it also has {name}" for name in found if name not in wanted]
        faults += [
            f"its {name} is {describe(found[name])}, not {describe(leaf)}"
            for name, leaf in wanted.items()
            if name in found and not _fits(found[name], leaf, check_dtypes)
        ]
        if faults:
            more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
            hint = ' For the model of a run, pass under="model".'
            raise ValueError(
                f"{self.path} does not match the given tree: {'; '.join(faults[:4])}{more}."
                + (hint if not under and "/history/loss" in found else "")
            )
        leaves = [_place(name, self.saved[name], found[name], x) for name, x in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _named_leaves(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    """Fields, dict keys and positions are spelled alike, so a container may change its class."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        parts = (jax.tree_util.keystr((part,), simple=True) for part in path)
        name = prefix + "".join("/" + part.replace("~", "~0").replace("/", "~1") for part in parts)
        if name in named:
            raise ValueError(f"A checkpoint needs a path for each leaf, but two are at {name}.")
        named[name] = leaf
    return named


def _fits(value: Any, like: Any, check_dtypes: bool) -> bool:
    if np.shape(value) != np.shape(like):
        return False
    if not check_dtypes or not (hasattr(value, "dtype") or hasattr(like, "dtype")):
        return True
    if hasattr(value, "dtype") and hasattr(like, "dtype"):
        return value.dtype.name == like.dtype.name
    # A Python number stands for the array that jit makes of it.
    return jax.eval_shape(lambda: value).dtype == jax.eval_shape(lambda x: x, like).dtype


def _place(name: str, saved: Saved, value: Any, like: Any) -> Any:
    """Turn a saved JAX array back into one, and spread it over devices as `like` is."""
    if saved.is_jax_array:
        if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
            raise ValueError(f"{name} is {value.dtype}, which needs jax_enable_x64 to be on.")
        if saved.weak_type:
            value = jnp.full(value.shape, value.dtype.type(0).item()).at[...].set(value)
    elif not isinstance(value, jax.Array):
        return value
    sharding = getattr(like, "sharding", None)
    spread = isinstance(sharding, jax.NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.Mesh
    )
    return jax.device_put(value, sharding if spread else None)
