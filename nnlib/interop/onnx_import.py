"""Layers from the LSTM, GRU and RNN nodes of an ONNX model."""

from typing import Any

from nnlib.interop import gates
from nnlib.interop.gates import Foreign, Portable, check_weight
from nnlib.interop.onnx_graph import Scope, import_onnx, read_model

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# The first two parametrise only activations that are refused; the last, which outputs exist.
_IRRELEVANT = ("activation_alpha", "activation_beta", "output_sequence")


def from_onnx(model: Any, *, drop_stored_state: bool = False) -> dict[str, Portable]:
    """A layer for each recurrent node of a `ModelProto`, its bytes or its file, in graph order.

    The keys are the nodes' names, or their first outputs' where names are missing or repeated.
    A layer holds no initial state, so a node that stores one other than zero is refused, unless
    you will pass it to the layer yourself and say `drop_stored_state`.
    """
    model = read_model(model)
    opsets = {each.domain: each.version for each in model.opset_import}
    layers = {}
    for node, scope in Scope(model.graph, opsets).walk():
        if not node.op_type.endswith(tuple(gates.LAYERS)):
            continue
        name = node.name
        if not name or name in layers:
            name = next(filter(None, node.output), node.op_type)
        while name in layers:
            name += "_"
        caller = f"from_onnx, at node {name!r},"
        if node.op_type not in gates.LAYERS or node.domain not in ("", "ai.onnx"):
            raise ValueError(f"{caller} cannot represent {node.domain}.{node.op_type}.")
        layers[name] = _read_node(caller, node, scope, drop_stored_state)
    if not layers:
        found = sorted({node.op_type for node in model.graph.node})
        raise ValueError(f"from_onnx needs an LSTM, GRU or RNN node, but the model has {found}.")
    return layers


def _read_node(caller: str, node: Any, scope: Scope, drop_stored_state: bool) -> Portable:
    kind, inputs = node.op_type, dict(zip(_INPUTS, node.input, strict=False))
    attributes = {a.name: import_onnx().helper.get_attribute_value(a) for a in node.attribute}
    declared_size = attributes.pop("hidden_size", "units")
    settings = _read_settings(caller, kind, attributes)
    directions = 2 if settings["bidirectional"] else 1

    for role in () if drop_stored_state else ("initial_h", "initial_c"):
        stored = scope.constant(scope.before_broadcast(inputs.get(role, "")))
        if stored is not None and stored.any():
            raise ValueError(
                f"{caller} found a stored {role}, {inputs[role]!r}, which a layer cannot hold. "
                "Say drop_stored_state=True and pass that state when you call the layer."
            )

    def read(role: str, *shape: int | str) -> Any:
        if not inputs.get(role) and role in ("B", "P"):
            return [None] * directions
        array = scope.constant(name := inputs.get(role, ""))
        if array is None:
            raise ValueError(f"{caller} needs {role} ({name!r}) to be stored in the model.")
        check_weight(caller, f"{role} ({name!r})", array, (directions, *shape))
        return array

    hidden = read("R", "gates", declared_size).shape[-1]
    width = hidden * len(gates.ONNX[kind])
    arrays = read("W", width, "inputs"), read("R", width, hidden), read("B", 2 * width)
    parts = [
        Foreign(w.T, r.T, [] if b is None else b.reshape(2, width), peephole)
        for w, r, b, peephole in zip(*arrays, read("P", 3 * hidden), strict=True)
    ]
    return gates.import_layer(kind, gates.ONNX, parts, **settings)


def _read_settings(caller: str, kind: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """Our settings for the node's attributes, each of which is either honoured or refused."""

    def take(name: str, *choices: Any) -> Any:
        """The attribute, which must be one of `choices` and is by default the first."""
        value = attributes.pop(name, choices[0])
        value = value.decode() if isinstance(value, bytes) else value
        if value not in choices:
            raise ValueError(f"{caller} needs {name} in {list(choices)}, but got {value!r}.")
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

    given = [name.decode() for name in attributes.pop("activations", [])]
    names = [name.lower() for name in given] or _ACTIVATIONS[kind]
    supported = [[name] for name in gates.ACTIVATIONS] if kind == "RNN" else [_ACTIVATIONS[kind]]
    if not any(names in (each, 2 * each) for each in supported):
        raise ValueError(
            f"{caller} needs activations to be {' or '.join(map(str, supported))}, alike in both "
            f"directions, but got {given}."
        )
    if kind == "RNN":
        settings["activation"] = names[0]

    if rest := [f"{name}={value}" for name, value in attributes.items() if name not in _IRRELEVANT]:
        raise ValueError(f"{caller} cannot honour {', '.join(rest)}.")
    return settings
