"""Tracing a function for export: no kernel is chosen, and a recurrence stays one equation."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

import cells
from nnlib.interop.onnx_export.recurrent_node import OnnxCell, as_onnx_cell

# This is part of `jit`'s cache key, so that a trace for export and one for running never mix.
_exporting = jax.make_user_context(default_value=False)
_lock = threading.RLock()

_NODE_WEIGHTS = {"input", "recurrent", "bias", "peephole"}
# Dropout fits because it acts only with a key, and a call with a key does not fit.
_NODE_SETTINGS = {"mask", "time_major", "reverse", "backend", "recurrent_dropout"}


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A call of `cells.recur` that a node could compute."""

    onnx_cell: OnnxCell
    time_major: bool
    reverse: bool
    structure: PyTreeDef  # Of the operands: `(weights, x, state, mask)`.
    as_loop: Callable[..., list[Array]]  # The same call as a plain scan, on those leaves.
    results: Sequence[jax.ShapeDtypeStruct]


def trace(function: Callable[..., PyTree], arguments: PyTree) -> ClosedJaxpr:
    with _recurrences_as_nodes(), jax.disable_jit(False):
        # A function of our own keeps JAX from reusing a trace that holds older weights.
        return jax.make_jaxpr(lambda *a: function(*a))(*arguments)


@contextlib.contextmanager
def _recurrences_as_nodes() -> Iterator[None]:
    """Stand in for `cells.recur`, which layers call. Other threads still reach the real one."""
    with _lock, _exporting(True):
        recur = cells.recur
        as_node = functools.partial(_recur_as_node, recur)
        vars(cells)["recur"] = lambda *a, **k: (as_node if _exporting.value else recur)(*a, **k)
        try:
            yield
        finally:
            cells.recur = recur


def _recur_as_node(
    recur: Callable[..., PyTree],
    cell: cells.Cell,
    weights: cells.RecurrentWeights,
    x: Array,
    state: PyTree = None,
    **settings: Any,
) -> PyTree:
    if opposite := settings.pop("opposite", None):  # Each direction gets its own node.
        backwards = settings | {"reverse": True, "key": opposite[2]}
        a = _recur_as_node(recur, cell, weights, x, state, **settings)
        b = _recur_as_node(recur, cell, opposite[0], x, opposite[1], **backwards)
        return jax.numpy.concatenate([a[0], b[0]], -1), (a[1], b[1])
    settings |= {"backend": "reference", "remat": False}  # Neither changes the result.
    if not settings.get("recurrent_dropout") and not settings.get("zoneout"):
        settings.pop("key", None)
    if state is not None and settings.get("reset") is None:
        weights = weights._replace(initial=None)  # Nothing is left for it to start.
    onnx_cell = as_onnx_cell(cell)
    if onnx_cell is None or not _fits_a_node(weights, (x, state), settings):
        return recur(cell, weights, x, state, **settings)

    operands, structure = jax.tree.flatten((weights, x, state, settings.pop("mask", None)))

    def run(*operands: Array) -> PyTree:
        weights, x, state, mask = jax.tree.unflatten(structure, operands)
        return recur(cell, weights, x, state, mask=mask, **settings)

    results, result_structure = jax.tree.flatten(jax.eval_shape(run, *operands))
    layout = bool(settings.get("time_major")), bool(settings.get("reverse"))
    call = Recurrence(onnx_cell, *layout, structure, lambda *a: jax.tree.leaves(run(*a)), results)
    return jax.tree.unflatten(result_structure, recurrence_p.bind(*operands, call=call))


def _fits_a_node(weights: cells.RecurrentWeights, arrays: PyTree, settings: dict[str, Any]) -> bool:
    """Whatever is not known to fit must be off. ONNX Runtime's nodes have no float64."""
    extras = [array for name, array in weights._asdict().items() if name not in _NODE_WEIGHTS]
    others = [value for name, value in settings.items() if name not in _NODE_SETTINGS]
    return (
        not jax.tree.leaves(extras)
        and all(each is None or (isinstance(each, int | float) and not each) for each in others)
        and all(jax.typeof(each).dtype.itemsize <= 4 for each in jax.tree.leaves(arrays))
    )


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: Recurrence
) -> tuple[list[Array], list[int]]:
    return jax.vmap(call.as_loop, tuple(axes))(*operands), [0] * len(call.results)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, call: Recurrence
) -> tuple[list[Array], list[Array]]:
    return jax.jvp(call.as_loop, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


# Whatever transforms or runs the equation gets the plain scan.
recurrence_p = Primitive("recurrent_node")
recurrence_p.multiple_results = True
recurrence_p.def_impl(lambda *operands, call: call.as_loop(*operands))
recurrence_p.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(each.shape, each.dtype) for each in call.results]
)
batching.primitive_batchers[recurrence_p] = _batch
ad.primitive_jvps[recurrence_p] = _jvp
