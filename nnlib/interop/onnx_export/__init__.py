"""ONNX models from JAX functions, and from recurrent layers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from jaxtyping import ArrayLike, PyTree

from cells.checks import Unmet, naming_errors
from nnlib.interop.gates import StandardLayer
from nnlib.interop.onnx_export.function import export_function
from nnlib.interop.onnx_export.layer import export_layer_alone

if TYPE_CHECKING:
    from onnx import ModelProto


@naming_errors
def to_onnx(
    function: Callable[..., PyTree],
    *examples: PyTree[ArrayLike],
    shapes: PyTree[str | None] = None,
    lengths: bool = False,
    state: bool = False,
) -> "ModelProto":
    """A model that computes `function(*examples)` at any batch size and length.

    Each array in `examples` is an input, named after its parameter and its place in the pytree.
    What `function` closes over is stored. Recurrent layers become ONNX's LSTM, GRU and RNN nodes
    where those fit, and loops elsewhere. The model is returned only if ONNX Runtime reproduces
    `function` on the examples.

    Without examples, `function` must be an LSTM, a GRU or an RNN. The model then maps `x` to
    `outputs`, `h` and an LSTM's `c`, all shaped as the layer's are.

    Args:
        shapes: A string such as "batch, time, _" for each example, as
            `jax.export.symbolic_args_specs` takes them. By default, the axes that `function`
            lets vary are free.
        lengths: Without examples, adds the int32 input `lengths`.
        state: Without examples, adds the inputs `initial_h` and an LSTM's `initial_c`.
    """
    if not examples:
        if shapes is not None:
            raise Unmet("examples beside shapes", "none")
        return export_layer_alone(cast(StandardLayer, function), lengths, state)
    if lengths or state:
        raise Unmet("lengths and state to be among the examples", "them as flags beside examples")
    return export_function(function, examples, shapes)
