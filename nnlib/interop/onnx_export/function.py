"""A model of a JAX function: its inputs and outputs, their names, and their free sizes."""

import inspect
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval
from jaxtyping import PyTree

from cells.checks import Unmet, describe
from nnlib.interop.onnx_export import rules
from nnlib.interop.onnx_export.converter import Converter, Value, is_representable
from nnlib.interop.onnx_export.free_axes import free_types
from nnlib.interop.onnx_export.graph import Dimensions, Graph, element_type, widened
from nnlib.interop.onnx_export.sizes import Sizes
from nnlib.interop.onnx_export.tracing import trace
from nnlib.interop.onnx_export.verification import verify
from nnlib.layers.layer import Layer

if TYPE_CHECKING:
    from onnx import ModelProto


def export_function(
    function: Callable[..., PyTree], examples: tuple[PyTree, ...], shapes: PyTree[str | None]
) -> "ModelProto":
    if not callable(function):
        needed = "a function, such as functools.partial(scores, model)"
        raise Unmet(needed, type(function).__name__, TypeError)
    inputs = _named_inputs(function, examples)
    arguments = jax.tree.map(jnp.asarray, examples)
    with jax.default_matmul_precision("highest"):
        outputs = _named([("output", function(*arguments))], taken=inputs)
    if not outputs:
        raise Unmet("a function that returns arrays", "one that returns none")

    structure = jax.tree.structure(arguments)

    def trace_at(types: list[ShapeDtypeStruct]) -> ClosedJaxpr:
        return trace(function, jax.tree.unflatten(structure, types))

    types = [ShapeDtypeStruct(each.shape, each.dtype) for each in jax.tree.leaves(arguments)]
    if shapes is None:
        types = free_types(trace_at, types, list(inputs), _pruned(trace_at(types))[1])
    else:
        types = _given_types(arguments, shapes)

    graph = Graph()
    converter, operands = _begin(graph, inputs, types)
    jaxpr, used = _pruned(trace_at(types))
    # The rules are written in JAX, and count on its usual settings.
    with (
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        results = converter.convert(jaxpr, list(itertools.compress(operands, used)))
    for name, result in zip(outputs, results, strict=True):
        _check_dtype(name, result.type)
        graph.output(name, result.name, result.type.dtype, _dimensions(result.type))
    model = graph.model(getattr(function, "__name__", type(function).__name__), rules.OPSET)
    is_half = not converter.computed_dtypes.isdisjoint(map(np.dtype, (jnp.float16, jnp.bfloat16)))
    verify(model, inputs, outputs, is_half)
    return model


def _named_inputs(
    function: Callable[..., PyTree], examples: tuple[PyTree, ...]
) -> dict[str, np.ndarray]:
    try:
        parameters = list(inspect.signature(function).bind(*examples).arguments.items())
    except ValueError:  # Some built-in functions have no signature.
        parameters = [("input", examples)]
    except TypeError as error:
        raise Unmet("an example for each parameter", f"a mismatch: {error}", TypeError) from None
    inputs = _named(parameters, taken={})
    for name, leaf in inputs.items():
        if isinstance(leaf, Layer):
            raise Unmet(
                "examples of the inputs alone",
                f"a layer in {name}. Close over the model: functools.partial(function, model)",
                TypeError,
            )
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            raise Unmet(f"{name} to be an array", f"{leaf!r}. Close over any settings", TypeError)
        _check_dtype(name, leaf)
        if not leaf.size:
            raise Unmet(f"{name} to have entries", describe(leaf))
    return {name: np.asarray(leaf, widened(leaf.dtype)) for name, leaf in inputs.items()}


def _named(trees: list[tuple[str, PyTree]], taken: dict[str, np.ndarray]) -> dict[str, PyTree]:
    """Each leaf by its path, such as `batch.words.values`."""
    leaves = {}
    for root, tree in trees:
        for path, leaf in jax.tree.leaves_with_path(tree, lambda each: isinstance(each, Layer)):
            name = ".".join([root, *(jax.tree_util.keystr((key,), simple=True) for key in path)])
            while name in leaves or name in taken:
                name += "_"
            leaves[name] = leaf
    return leaves


def _check_dtype(name: str, array: jax.Array | np.ndarray | np.generic | ShapeDtypeStruct) -> None:
    if not is_representable(array.dtype):
        needed = f"{name} to hold booleans, integers or real floats of 16 bits or more"
        raise Unmet(needed, describe(array), TypeError)


def _given_types(arguments: PyTree, shapes: PyTree[str | None]) -> list[ShapeDtypeStruct]:
    needed = "shapes that describe the examples"
    try:
        prefix = tuple(shapes) if isinstance(shapes, list) else shapes
        types = jax.tree.leaves(jax.export.symbolic_args_specs(arguments, prefix))
    except (ValueError, IndexError) as error:
        raise Unmet(needed, f"{shapes!r}: {error}") from None
    for type, example in zip(types, jax.tree.leaves(arguments), strict=True):
        if type.ndim != example.ndim:
            raise Unmet(needed, f"{list(type.shape)} for {describe(example)}")
    return types


def _pruned(jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[bool]]:
    """The jaxpr without what no result needs, and which of its inputs some result does need."""
    inner, kept, used = partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))
    return ClosedJaxpr(inner, list(itertools.compress(jaxpr.consts, kept))), used


def _begin(
    graph: Graph, inputs: dict[str, np.ndarray], types: list[ShapeDtypeStruct]
) -> tuple[Converter, list[Value]]:
    """Declare the inputs, with the examples' dtypes, and make of them what JAX would."""
    named = dict(zip(inputs, types, strict=True))
    for name, type in named.items():
        graph.input(name, inputs[name].dtype, _dimensions(type))
    sizes, operands = Sizes(graph, {name: type.shape for name, type in named.items()}), []
    for name, type in named.items():
        # This changes nothing, but makes the input wait for the checks of its sizes.
        value = graph.apply("Reshape", name, sizes.vector(type.shape))
        if inputs[name].dtype != widened(type.dtype):
            value = graph.apply("Cast", value, to=element_type(type.dtype))
        operands.append(Value(value, type))
    return Converter(graph, sizes, rules.RULES), operands


def _dimensions(type: ShapeDtypeStruct) -> Dimensions:
    return [str(size) if jax.export.is_symbolic_dim(size) else int(size) for size in type.shape]
