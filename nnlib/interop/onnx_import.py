"""Layers from the LSTM, GRU and RNN nodes of an ONNX model."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from cells.checks import Unmet, naming_errors
from nnlib.interop import gates, onnx_activations
from nnlib.interop.checks import check_choice, check_weight
from nnlib.interop.extras import import_extra
from nnlib.interop.gates import ForeignWeights, StandardLayer
from nnlib.interop.onnx_graph import Scope, read_model
from nnlib.interop.onnx_origins import Origin, origin_of

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_INPUTS: tuple[str, ...] = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_INPUTS += ("W_scale", "W_zero_point", "R_scale", "R_zero_point")
_INT8_LSTM = "com.microsoft", "DynamicQuantizeLSTM"  # ONNX Runtime's, which has those four more.
_IRRELEVANT = ("output_sequence",)  # It says which outputs exist.


@naming_errors
def from_onnx(
    model: "ModelProto | bytes | str | os.PathLike[str]",
    *,
    drop_stored_state: bool = False,
    drop_stored_lengths: bool = False,
) -> dict[str, StandardLayer]:
    """A layer for each recurrent node of a `ModelProto`, its bytes or its file, in graph order.

    The keys are the nodes' names, or their first outputs' where names are missing or repeated.
    A layer is time-major where its node is, which is ONNX's default.

    Only weights are imported, so a node is refused if the model stores its lengths, or an initial
    state other than zero. Say `drop_stored_lengths` or `drop_stored_state`, and pass those to the
    layer yourself. A value counts as stored if it depends on the inputs only through their shapes.
    """
    model = read_model(model)
    nodes = list(Scope(model.graph, model.opset_import).walk())
    layers = {}
    for node, scope in nodes:
        if not node.op_type.endswith(tuple(gates.LAYERS)):
            continue
        name = node.name
        if not name or name in layers:
            name = next(filter(None, node.output), node.op_type)
        while name in layers:
            name += "_"
        try:
            layers[name] = _read_node(node, scope)
            _refuse_stored(node, scope, drop_stored_state, drop_stored_lengths)
        except Unmet as unmet:
            raise unmet.named(f"from_onnx, at node {name!r},") from None
    if not layers:
        found = sorted({node.op_type for node, _ in nodes})
        raise Unmet("an LSTM, GRU or RNN node", f"a model that has only {found}")
    return layers


def _refuse_stored(node: "NodeProto", scope: Scope, drop_state: bool, drop_lengths: bool) -> None:
    for role, name in zip(_INPUTS, node.input, strict=False):
        if name and role == "sequence_lens" and not drop_lengths:
            refused, what = origin_of(name, scope) != Origin.INPUT, "lengths"
        elif name and role.startswith("initial_") and not drop_state:
            refused, what = origin_of(name, scope) not in (Origin.ZERO, Origin.INPUT), "state"
        else:
            continue
        if refused:
            raise Unmet(
                f"{role} to come from the model's inputs, since only weights are imported",
                f"the stored {name!r}. Say drop_stored_{what}=True, and pass the {what} when you "
                "call the layer",
            )


def _read_node(node: "NodeProto", scope: Scope) -> StandardLayer:
    kind, inputs = node.op_type, dict(zip(_INPUTS, node.input, strict=False))
    if is_int8 := (node.domain, kind) == _INT8_LSTM:
        kind = "LSTM"
    elif kind not in gates.LAYERS or node.domain not in ("", "ai.onnx"):
        raise Unmet("one of ONNX's own operators", f"{node.domain}.{kind}")
    value_of = import_extra("onnx").helper.get_attribute_value
    attributes = {attribute.name: value_of(attribute) for attribute in node.attribute}
    declared_size = attributes.pop("hidden_size", "units")
    settings = _read_settings(kind, attributes)
    directions = 2 if settings["bidirectional"] else 1

    def stored(role: str) -> np.ndarray:
        array = scope.constant(name := inputs.get(role, ""))
        if array is None:
            raise Unmet(f"{role} ({name!r}) to be stored in the model", "a value that varies")
        return array

    def by_column(role: str) -> np.ndarray:
        """A number for each direction, or for each of its columns, as `[directions, 1, -1]`."""
        return stored(role).astype(np.float32).reshape(directions, 1, -1)

    def read(role: str, *shape: int | str) -> Any:
        if not inputs.get(role) and role in ("B", "P"):
            return [None] * directions
        array = stored(role)
        if is_int8 and role in ("W", "R"):
            array = (array - by_column(f"{role}_zero_point")) * by_column(f"{role}_scale")
            array = array.swapaxes(1, 2)
        check_weight(f"{role} ({inputs[role]!r})", array, (directions, *shape))
        return array

    hidden = read("R", "gates", declared_size).shape[-1]
    width = hidden * len(gates.ONNX[kind])
    arrays = read("W", width, "inputs"), read("R", width, hidden), read("B", 2 * width)
    parts = [
        ForeignWeights(w.T, r.T, [] if b is None else list(b.reshape(2, width)), peephole)
        for w, r, b, peephole in zip(*arrays, read("P", 3 * hidden), strict=True)
    ]
    if is_int8:
        scales = np.stack([by_column(f"{m}_scale")[:, 0] * np.ones(width, "f") for m in "WR"], 1)
        parts = [part._replace(scales=list(s)) for part, s in zip(parts, scales, strict=True)]
    return gates.import_layer(kind, gates.ONNX, parts, **settings)


def _read_settings(kind: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """Our settings for the node's attributes, each of which is either honoured or refused."""

    def take(name: str, *choices: Any) -> Any:
        """The attribute, which must be one of `choices` and is by default the first."""
        value = attributes.pop(name, choices[0])
        value = value.decode() if isinstance(value, bytes) else value
        check_choice(name, value, choices)
        return value

    direction = take("direction", "forward", "reverse", "bidirectional")
    settings = {
        "bidirectional": direction == "bidirectional",
        "reverse": direction == "reverse",
        "time_major": take("layout", 0, 1) == 0,
    }
    take("input_forget", 0)
    if kind == "GRU":
        settings["reset_after"] = attributes.pop("linear_before_reset", 0) != 0

    names = [name.decode() for name in attributes.pop("activations", [])]
    alphas, betas = (attributes.pop(f"activation_{name}", []) for name in ("alpha", "beta"))
    settings |= onnx_activations.read(kind, names, alphas, betas)

    if rest := [f"{name}={value}" for name, value in attributes.items() if name not in _IRRELEVANT]:
        raise Unmet("attributes that a layer can honour", ", ".join(rest))
    return settings
