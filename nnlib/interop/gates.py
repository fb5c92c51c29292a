"""Where each library keeps each gate, and the conversion between their weights and ours."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cells import RecurrentWeights
from cells.checks import Unmet
from cells.quantized import Quantized
from nnlib.layers.recurrent import GRU, LSTM, RNN

StandardLayer = LSTM | GRU | RNN
Orders = dict[str, str]  # For each kind of layer, its gates in order, a letter each.

OURS = {"LSTM": "figo", "peephole": "fio", "GRU": "rzn", "RNN": "h"}
TORCH = {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"}
KERAS = {"LSTM": "ifgo", "GRU": "zrn", "RNN": "h"}
ONNX = {"LSTM": "iofg", "peephole": "iof", "GRU": "zrn", "RNN": "h"}

LAYERS: dict[str, type[StandardLayer]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}


class ForeignWeights(NamedTuple):
    """One direction of one layer, with another library's gate order along the last axes."""

    input: np.ndarray
    recurrent: np.ndarray
    biases: Sequence[np.ndarray]  # The input's, then the state's. One left out is zero.
    peephole: np.ndarray | None = None
    projection: np.ndarray | None = None
    scales: Sequence[np.ndarray] = ()  # Of the two matrices' columns, if they were quantized.


def import_layer(
    kind: str, orders: Orders, parts: list[ForeignWeights], **settings: Any
) -> StandardLayer:
    reset_after = kind == "GRU" and settings.get("reset_after", True)
    weights = tuple(_import(kind, orders, part, reset_after) for part in parts)
    return LAYERS[kind](weights=weights, **settings)


def _import(kind: str, orders: Orders, part: ForeignWeights, reset_after: bool) -> RecurrentWeights:
    def arrange(array: np.ndarray, name: str = kind) -> np.ndarray:
        return _reorder(array, orders[name], OURS[name])

    # In half precision the sum of the two biases would be rounded.
    biases = np.zeros((2, part.input.shape[1]), jnp.promote_types(part.input.dtype, jnp.float32))
    for row, given in zip(biases, part.biases, strict=False):
        row[:] = given
    from_input, from_state = arrange(biases)
    bias = from_input + from_state
    if reset_after:
        # The reset gate scales the state's candidate bias but not the input's, so both are kept.
        n = 2 * len(bias) // 3
        bias = np.concatenate([bias[:n], from_state[n:], from_input[n:]])
    peephole = None if part.peephole is None else arrange(part.peephole, "peephole").reshape(3, -1)
    matrices: list[Any] = [arrange(part.input), arrange(part.recurrent)]
    scales = list(map(arrange, part.scales))
    w, u = _as_quantized(matrices, scales) or map(jnp.asarray, matrices)
    return RecurrentWeights(
        input=w,
        recurrent=u,
        bias=jnp.asarray(bias) if part.biases else None,
        peephole=None if peephole is None else jnp.asarray(peephole),
        # JAX may share a NumPy array's memory, which the other library could go on changing.
        projection=None if part.projection is None else jnp.asarray(part.projection.copy()),
    )


def _as_quantized(matrices: list[np.ndarray], scales: list[np.ndarray]) -> list[Any]:
    """The matrices in int8, or [] if they have no scales or a zero point puts them out of range."""
    integers = [np.rint(matrix / scale) for matrix, scale in zip(matrices, scales, strict=False)]
    if not all((each == each.clip(-128, 127)).all() for each in integers):
        return []
    return [
        Quantized.of_integers(jnp.int8(n), jnp.asarray(s))
        for n, s in zip(integers, scales, strict=True)
    ]


def export_layer(
    layer: StandardLayer, orders: Orders, lacking: Collection[str], advice: str = ""
) -> tuple[str, list[ForeignWeights]]:
    """The layer's kind and weights, unless it uses a feature that the library is `lacking`."""
    kind = next((name for name, cls in LAYERS.items() if isinstance(layer, cls)), None)
    if kind is None:
        raise Unmet("an LSTM, a GRU or an RNN", type(layer).__name__ + advice, TypeError)
    first = layer.weights[0]
    features = {
        "peephole": first.peephole is not None,
        "projection": first.projection is not None,
        "layer_norm": first.gain is not None,
        "zoneout": layer.zoneout > 0,
        "reverse": layer.reverse,
        "learn_initial_state": first.initial is not None,
        "reset_after=False": isinstance(layer, GRU) and not layer.reset_after,
    }
    if refused := [name for name in (*lacking, "layer_norm", "zoneout") if features[name]]:
        needed = f"a layer without {' or '.join(refused)}, which the format lacks"
        raise Unmet(needed, f"{layer!r}{advice}")
    reset_after = isinstance(layer, GRU) and layer.reset_after
    return kind, [export_weights(kind, orders, weights, reset_after) for weights in layer.weights]


def export_weights(
    kind: str, orders: Orders, weights: RecurrentWeights, reset_after: bool
) -> ForeignWeights:
    def widen(array: Array | np.ndarray) -> np.ndarray:
        return np.array(array, jnp.promote_types(array.dtype, jnp.float32))

    def arrange(array: Array | np.ndarray, name: str = kind) -> np.ndarray:
        return _reorder(widen(array), OURS[name], orders[name])

    biases = []
    if weights.bias is not None:
        bias = widen(weights.bias)
        biases = [bias, np.zeros_like(bias)]
        if reset_after:
            r, z, from_state, from_input = np.split(bias, 4)
            biases = [
                np.hstack([r, z, from_input]),
                np.hstack([*np.zeros_like([r, z]), from_state]),
            ]
    hidden = weights.input.shape[1] // len(OURS[kind])
    h_size = hidden if weights.projection is None else weights.projection.shape[1]
    return ForeignWeights(
        arrange(weights.input),
        _with_zeros_between_heads(arrange(weights.recurrent), hidden, h_size),
        list(map(arrange, biases)),
        None if weights.peephole is None else arrange(weights.peephole.reshape(-1), "peephole"),
        None if weights.projection is None else widen(weights.projection),
    )


def _with_zeros_between_heads(recurrent: np.ndarray, hidden: int, h_size: int) -> np.ndarray:
    """The whole block-diagonal matrix, since no other library has heads."""
    rows, columns = recurrent.shape
    heads = h_size // rows
    head_of_row = np.arange(h_size) // rows
    head_of_column = np.arange(columns) % hidden // (hidden // heads)
    return np.where(head_of_row[:, None] == head_of_column, np.tile(recurrent, (heads, 1)), 0)


def _reorder(array: np.ndarray, source: str, target: str) -> np.ndarray:
    gates = dict(zip(source, np.split(array, len(source), axis=-1), strict=True))
    return np.concatenate([gates[name] for name in target], axis=-1)


def kind_of(name: str, gates: int, hidden: int) -> str:
    """The kind of layer whose weights are `gates` wide for `hidden` units."""
    for kind in LAYERS:
        if hidden and gates == hidden * len(OURS[kind]):
            return kind
    needed = f"{name} to hold 4 gates (LSTM), 3 (GRU) or 1 (RNN) for each unit"
    raise Unmet(needed, f"one that holds {gates} for {hidden} units")
