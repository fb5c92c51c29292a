"""The state dicts of PyTorch's LSTM, GRU and RNN, and of their cells."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnlib.interop import gates
from nnlib.interop.gates import Foreign, Portable, check_weight

_KEY = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(\d+)(_reverse)?)?")


def from_torch(
    state_dict: Mapping[str, Any],
    prefix: str = "",
    *,
    batch_first: bool,
    activation: str | None = None,
) -> Portable:
    """The layer whose tensors or arrays are under `prefix`, such as "encoder.rnn", in `state_dict`.

    `batch_first` is the module's. An RNN also needs `activation`, the module's `nonlinearity`.

    >>> weights = {"rnn.weight_ih_l0": np.ones((12, 2)), "rnn.weight_hh_l0": np.ones((12, 4))}
    >>> layer = nn.from_torch(weights, "rnn", batch_first=True)
    >>> type(layer).__name__, layer.input_size, layer.hidden_size
    ('GRU', 2, 4)
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            "from_torch needs a mapping, such as module.state_dict(), and opens no file, "
            f"but got {type(state_dict).__name__}."
        )
    if not isinstance(batch_first, bool | np.bool_):
        raise TypeError(f"from_torch needs batch_first True or False, but got {batch_first!r}.")
    if any(str(key).startswith(f"{prefix}.") for key in state_dict):
        prefix += "."
    names, suffixes, directions = _read_keys([str(key) for key in state_dict], prefix)
    arrays = {
        suffix: {name: _to_numpy(state_dict[prefix + name + suffix]) for name in names}
        for suffix in suffixes
    }
    kind = _check_shapes(arrays, prefix, directions)
    parts = [
        Foreign(
            each["weight_ih"].T,
            each["weight_hh"].T,
            [each[name] for name in names if name.startswith("bias")],
            projection=each["weight_hr"].T if "weight_hr" in each else None,
        )
        for each in arrays.values()
    ]
    return gates.import_layer(
        kind,
        gates.TORCH,
        parts,
        bidirectional=directions == 2,
        time_major=not batch_first,
        **gates.activation_setting("from_torch", kind, activation, ("tanh", "relu")),
    )


def to_torch(layer: Portable, prefix: str = "") -> dict[str, Any]:
    """Tensors for `load_state_dict` of a `torch.nn.LSTM`, `GRU` or `RNN` with the same settings."""
    lacking = "peephole", "reverse", "reset_after=False", "activation='sigmoid'"
    _, parts = gates.export_layer("to_torch", layer, gates.TORCH, lacking)
    import torch

    prefix = prefix and prefix.removesuffix(".") + "."
    tensors = {}
    for suffix, part in zip(_suffixes(layer.layers, layer.directions), parts, strict=True):
        arrays = {
            "weight_ih": part.input,
            "weight_hh": part.recurrent,
            "bias_ih": part.biases[0],
            "bias_hh": part.biases[1],
            "weight_hr": part.projection,
        }
        for name, array in arrays.items():
            if array is not None:
                tensors[prefix + name + suffix] = torch.from_numpy(array.T.copy())
    return tensors


def _suffixes(layers: int, directions: int) -> list[str]:
    return [f"_l{layer}{way}" for layer in range(layers) for way in ["", "_reverse"][:directions]]


def _read_keys(keys: list[str], prefix: str) -> tuple[list[str], list[str], int]:
    """The names of each direction's tensors, each direction's suffix, and how many ways it runs."""
    present = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    matches = [match for key in present if (match := _KEY.fullmatch(key))]
    if not matches:
        others = sorted({key.partition("weight_hh")[0] for key in keys if "weight_hh" in key})
        raise ValueError(
            f"from_torch found no recurrent weights under the prefix {prefix!r}. "
            + (f"There are some under {others}." if others else f"The keys begin {keys[:8]}.")
        )
    seen = {match[1] for match in matches}
    names = ["weight_ih", "weight_hh"]
    names += ["bias_ih", "bias_hh"] if seen & {"bias_ih", "bias_hh"} else []
    names += seen & {"weight_hr"}
    directions = 2 if any(match[3] for match in matches) else 1
    # No more layers than keys, so that a stray "_l999999" does not make millions missing.
    layers = min(max(int(match[2] or -1) for match in matches) + 1, len(matches))
    suffixes = _suffixes(layers, directions) or [""]

    needed = [name + suffix for suffix in suffixes for name in names]
    faults = {
        "missing": [prefix + key for key in needed if key not in present],
        "stray": [prefix + key for key in present if key not in needed],
    }
    if any(faults.values()):
        listed = " and ".join(f"{fault} keys {keys}" for fault, keys in faults.items() if keys)
        raise ValueError(f"from_torch needs one module's weights, but there are {listed}.")
    return names, suffixes, directions


def _check_shapes(arrays: dict[str, dict[str, np.ndarray]], prefix: str, directions: int) -> str:
    """The kind of layer, which the first direction's shapes tell and the others' must follow."""
    suffix, first = next(iter(arrays.items()))
    for name, array in first.items():
        if name.startswith("weight"):
            check_weight("from_torch", prefix + name + suffix, array, ("rows", "columns"))
    rows, output = first["weight_hh"].shape
    if "weight_hr" in first:
        kind, rows = "LSTM", 4 * first["weight_hr"].shape[1]
    else:
        kind = gates.kind_of("from_torch", f"{prefix}weight_hh{suffix}", rows, output)
    for index, (suffix, each) in enumerate(arrays.items()):
        width = first["weight_ih"].shape[1] if index < directions else directions * output
        shapes = {
            "weight_ih": (rows, width),
            "weight_hh": (rows, output),
            "weight_hr": (output, rows // 4),
        }
        for name, array in each.items():
            check_weight("from_torch", prefix + name + suffix, array, shapes.get(name, (rows,)))
    return kind


def _to_numpy(tensor: Any) -> np.ndarray:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    # PyTorch does not know NumPy's bfloat16.
    if str(tensor.dtype) == "torch.bfloat16":
        return _to_numpy(tensor.float()).astype(jnp.bfloat16)
    return tensor.numpy(force=True)
