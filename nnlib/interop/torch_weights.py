"""The state dicts of PyTorch's LSTM, GRU and RNN, and of their cells."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from cells.checks import Unmet, naming_errors
from nnlib.interop import gates
from nnlib.interop.checks import check_activation_is_given, check_choice, check_weight
from nnlib.interop.gates import ForeignWeights, StandardLayer
from nnlib.interop.torch_parametrizations import fold_parametrizations

if TYPE_CHECKING:
    import torch

_ACTIVATIONS = {"LSTM": ["tanh"], "GRU": ["tanh"], "RNN": ["tanh", "relu"]}
_KEY = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(\d+)(_reverse)?)?")


@naming_errors
def from_torch(
    state_dict: Mapping[str, Any],
    prefix: str = "",
    *,
    batch_first: bool,
    activation: str | None = None,
) -> StandardLayer:
    """The layer whose tensors or arrays are under `prefix`, such as "encoder.rnn", in `state_dict`.

    `batch_first` is the module's. An RNN also needs `activation`, the module's `nonlinearity`.
    Weight normalisation and pruning are folded into the weights. For an int8 module, pass
    `module.get_weight() | module.get_bias()`.

    >>> weights = {"rnn.weight_ih_l0": np.ones((12, 2)), "rnn.weight_hh_l0": np.ones((12, 4))}
    >>> layer = nn.from_torch(weights, "rnn", batch_first=True)
    >>> type(layer).__name__, layer.input_size, layer.hidden_size
    ('GRU', 2, 4)
    """
    if not isinstance(state_dict, Mapping):
        needed = "a mapping, such as module.state_dict(), and opens no file"
        raise Unmet(needed, type(state_dict).__name__, TypeError)
    if not isinstance(batch_first, bool | np.bool_):
        raise Unmet("batch_first True or False", repr(batch_first), TypeError)
    if any(str(key).startswith(f"{prefix}.") for key in state_dict):
        prefix += "."
    tensors = fold_parametrizations(_module_under(prefix, state_dict), prefix)
    names, suffixes, directions = _read_keys(list(tensors), prefix)
    arrays = {suffix: {name: tensors[name + suffix] for name in names} for suffix in suffixes}
    kind = _check_shapes(arrays, prefix, directions)
    check_activation_is_given(kind, activation, _ACTIVATIONS[kind])
    check_choice(f"the {kind}'s activation", activation or "tanh", _ACTIVATIONS[kind])
    parts = [
        ForeignWeights(
            each["weight_ih"].T,
            each["weight_hh"].T,
            [each[name] for name in names if name.startswith("bias")],
            projection=each["weight_hr"].T if "weight_hr" in each else None,
            scales=_scales([state_dict.get(f"{prefix}weight_{m}{suffix}") for m in ("ih", "hh")]),
        )
        for suffix, each in arrays.items()
    ]
    return gates.import_layer(
        kind,
        gates.TORCH,
        parts,
        bidirectional=directions == 2,
        time_major=not batch_first,
        activation=activation or "tanh",
    )


@naming_errors
def to_torch(
    layer: StandardLayer, prefix: str = "", *, bias: bool | None = None
) -> dict[str, "torch.Tensor"]:
    """Tensors for `load_state_dict` of a `torch.nn.LSTM`, `GRU` or `RNN` with the same settings.

    `prefix`, such as "encoder.rnn", goes before each key. `bias` says whether the module has
    biases, and by default follows the layer. To drop biases, they must be zero. A layer with
    `heads` gets a whole recurrent matrix, with zeros between its blocks.
    """
    lacking = "peephole", "reverse", "reset_after=False", "learn_initial_state"
    kind, parts = gates.export_layer(layer, gates.TORCH, lacking)
    as_in_torch = f"as in PyTorch's {kind},"
    check_choice(f"the activation, {as_in_torch}", layer.activation, _ACTIVATIONS[kind])
    gate_activation = getattr(layer, "gate_activation", "sigmoid")
    check_choice(f"the gate_activation, {as_in_torch}", gate_activation, ["sigmoid"])
    bias = bool(parts[0].biases) if bias is None else bias
    if not bias and (largest := np.abs([part.biases for part in parts]).max(initial=0)):
        raise Unmet("the layer's biases to be zero for bias=False", f"one of size {largest:.3g}")
    import torch

    prefix = prefix and prefix.removesuffix(".") + "."
    tensors = {}
    for suffix, part in zip(_suffixes(layer.layers, layer.directions), parts, strict=True):
        biases = part.biases or [np.zeros_like(part.input[0])] * 2
        arrays = {
            "weight_ih": part.input,
            "weight_hh": part.recurrent,
            "bias_ih": biases[0] if bias else None,
            "bias_hh": biases[1] if bias else None,
            "weight_hr": part.projection,
        }
        for name, array in arrays.items():
            if array is not None:
                tensors[prefix + name + suffix] = torch.from_numpy(array.T.copy())
    return tensors


def _suffixes(layers: int, directions: int) -> list[str]:
    return [f"_l{layer}{way}" for layer in range(layers) for way in ["", "_reverse"][:directions]]


def _module_under(prefix: str, state_dict: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays under `prefix`, by the rest of their keys. Some must be recurrent weights."""
    keys = {str(key): key for key in state_dict}
    own = {name.removeprefix(prefix): key for name, key in keys.items() if name.startswith(prefix)}
    if any(name.startswith("_all_weight_values") for name in own):
        needed = "module.get_weight() | module.get_bias() for a quantized module"
        raise Unmet(needed, "its state dict, which does not tell layers from directions")
    if not any(_KEY.match(name.removeprefix("parametrizations.")) for name in own):
        heads = {name.partition("weight_hh")[0] for name in keys if "weight_hh" in name}
        others = sorted({head.removesuffix("parametrizations.") for head in heads})
        found = f"some only under {others}" if others else f"keys that begin {list(keys)[:8]}"
        raise Unmet(f"recurrent weights under the prefix {prefix!r}", found)
    return {name: to_numpy(state_dict[key]) for name, key in own.items()}


def _read_keys(present: list[str], prefix: str) -> tuple[list[str], list[str], int]:
    """The names of each direction's tensors, each direction's suffix, and how many ways it runs."""
    matches = [match for key in present if (match := _KEY.fullmatch(key))]
    seen = {match[1] for match in matches}
    names = ["weight_ih", "weight_hh"]
    names += ["bias_ih", "bias_hh"] if seen & {"bias_ih", "bias_hh"} else []
    names += seen & {"weight_hr"}
    directions = 2 if any(match[3] for match in matches) else 1
    # No more layers than keys, so that a stray "_l999999" does not make millions missing.
    layers = min(max((int(match[2] or -1) for match in matches), default=0) + 1, len(matches))
    suffixes = _suffixes(layers, directions) or [""]

    needed = [name + suffix for suffix in suffixes for name in names]
    faults = {
        "missing": [prefix + key for key in needed if key not in present],
        "stray": [prefix + key for key in present if key not in needed],
    }
    if any(faults.values()):
        listed = " and ".join(f"{fault} keys {keys}" for fault, keys in faults.items() if keys)
        raise Unmet("one module's weights", listed)
    return names, suffixes, directions


def _check_shapes(arrays: dict[str, dict[str, np.ndarray]], prefix: str, directions: int) -> str:
    """The kind of layer, which the first direction's shapes tell and the others' must follow."""
    suffix, first = next(iter(arrays.items()))
    for name, array in first.items():
        if name.startswith("weight"):
            check_weight(prefix + name + suffix, array, ("rows", "columns"))
    rows, output = first["weight_hh"].shape
    if "weight_hr" in first:
        kind, rows = "LSTM", 4 * first["weight_hr"].shape[1]
    else:
        kind = gates.kind_of(f"{prefix}weight_hh{suffix}", rows, output)
    for index, (suffix, each) in enumerate(arrays.items()):
        width = first["weight_ih"].shape[1] if index < directions else directions * output
        shapes = {
            "weight_ih": (rows, width),
            "weight_hh": (rows, output),
            "weight_hr": (output, rows // 4),
        }
        for name, array in each.items():
            check_weight(prefix + name + suffix, array, shapes.get(name, (rows,)))
    return kind


def _scales(matrices: list[Any]) -> list[np.ndarray]:
    """For each output of each matrix, if all are quantized."""
    if not all(getattr(matrix, "is_quantized", False) for matrix in matrices):
        return []
    return [
        np.full(
            len(m), m.q_per_channel_scales() if "channel" in str(m.qscheme()) else m.q_scale(), "f"
        )
        for m in matrices
    ]


def to_numpy(tensor: Any) -> np.ndarray:
    """Of PyTorch's tensor on any device, or of anything that NumPy takes."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    # PyTorch does not know NumPy's bfloat16.
    if str(tensor.dtype) == "torch.bfloat16":
        return to_numpy(tensor.float()).astype(jnp.bfloat16)
    return (tensor.dequantize() if tensor.is_quantized else tensor).numpy(force=True)
