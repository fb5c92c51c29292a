"""Keras's LSTM, GRU, SimpleRNN and Bidirectional, as layers or as lists of weights."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cells.checks import Unmet, naming_errors
from nnlib.interop import gates
from nnlib.interop.gates import Foreign, Portable, check_choice, check_weight

_CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell")
_LAYERS = ("LSTM", "GRU", "SimpleRNN", "RNN", *_CELLS)


@naming_errors
def from_keras(
    source: Any, *, activation: str | None = None, drop_stored_state: bool = False
) -> Portable:
    """The equivalent of a Keras layer, or of one layer's `get_weights()`.

    A layer's settings are read. Bare weights mean Keras 3's defaults, except that the bias reveals
    a GRU's `reset_after` and cuDNN's layout, and that a SimpleRNN needs its `activation`. So do
    not pass bare weights from before Keras 2.3, whose gates were hard sigmoids.

    A layer here holds no state, so a `stateful` one is refused, unless you will pass each call's
    state to the next yourself and say `drop_stored_state`.

    >>> layer = nn.from_keras([np.ones((2, 12)), np.ones((3, 12)), np.ones(12)])
    >>> type(layer).__name__, layer.input_size, layer.hidden_size
    ('LSTM', 2, 3)
    """
    if isinstance(source, list | tuple):
        return _from_weights(_split_directions(source), activation=activation)
    both = type(source).__name__ == "Bidirectional"
    layers = [source.forward_layer, source.backward_layer] if both else [source]
    settings, *backward = map(_read_settings, layers)
    if not drop_stored_state and any(getattr(layer, "stateful", False) for layer in layers):
        raise Unmet(
            "a layer that holds no state",
            "stateful=True. Say drop_stored_state=True, and pass each call's state to the next",
        )
    if both:
        check_choice("merge_mode", source.merge_mode, ["concat"])
        check_choice("the forward layer's go_backwards", layers[0].go_backwards, [False])
        for name, value in settings.items():
            check_choice(f"the backward layer's {name}", backward[0][name], [value])
    elif getattr(source, "go_backwards", False):
        if source.return_sequences:
            raise Unmet(
                "outputs in the order of the inputs",
                "go_backwards with return_sequences, whose outputs come last step first. "
                "Import layer.get_weights() and call it on x[:, ::-1]",
            )
        settings["reverse"] = True
    if activation is not None:
        check_choice("activation", activation, [settings["activation"]])
    return _from_weights([layer.get_weights() for layer in layers], **settings)


def _read_settings(layer: Any) -> dict[str, Any]:
    cell = getattr(layer, "cell", layer)
    # By name, which needs no import, and also turns away subclasses with other equations.
    for part, known in [(layer, _LAYERS), (cell, _CELLS)]:
        if type(part).__name__ not in known:
            needed = "an LSTM, a GRU, a SimpleRNN, a Bidirectional of one, or a list of its weights"
            raise Unmet(needed, type(part).__name__, TypeError)
    if not layer.get_weights():
        raise Unmet("a built layer", f"{layer.name}, which has no weights yet")
    config = cell.get_config()
    simple = type(cell).__name__ == "SimpleRNNCell"
    check_choice("activation", config["activation"], gates.ACTIVATIONS if simple else ("tanh",))
    check_choice("recurrent_activation", config.get("recurrent_activation", "sigmoid"), ["sigmoid"])
    return {
        "activation": config["activation"],
        "reset_after": config.get("reset_after"),
        "recurrent_dropout": float(config["recurrent_dropout"]),
        "time_major": getattr(layer, "time_major", False),
    }


def _split_directions(weights: Sequence[ArrayLike]) -> list[Sequence[ArrayLike]]:
    if len(weights) not in (2, 3, 4, 6):
        raise Unmet(
            "one layer's kernel, recurrent_kernel and perhaps bias, twice if it is bidirectional",
            f"arrays of shapes {[np.shape(each) for each in weights]}",
        )
    half = len(weights) // 2
    return [weights] if half == 1 else [weights[:half], weights[half:]]


def _from_weights(
    given: list[Sequence[ArrayLike]],
    activation: str | None,
    reset_after: bool | None = None,
    **settings: Any,
) -> Portable:
    directions = [[np.asarray(array) for array in each] for each in given]
    kernel, recurrent, *bias = directions[0]
    check_weight("kernel", kernel, ("inputs", "gates"))
    check_weight("recurrent_kernel", recurrent, ("units", "gates"))
    units, width = recurrent.shape
    kind = gates.kind_of("recurrent_kernel", width, units)
    cudnn = kind != "RNN" and bool(bias) and bias[0].shape == (2 * width,)
    if kind != "RNN" and not cudnn:
        _refuse_hard_sigmoid_era(given[0][0])
    if kind == "GRU":
        if reset_after is None:
            reset_after = cudnn or not bias or bias[0].ndim == 2
        settings["reset_after"] = reset_after
    shapes = {
        "kernel": (len(kernel), width),
        "recurrent_kernel": (units, width),
        "bias": (2 * width,) if cudnn else (2, width) if reset_after else (width,),
    }

    def read(way: str, arrays: list[np.ndarray]) -> Foreign:
        for (name, shape), array in zip(shapes.items(), arrays, strict=False):
            check_weight(way + name, array, shape)
        kernel, recurrent = (_from_cudnn(each, units) if cudnn else each for each in arrays[:2])
        return Foreign(kernel, recurrent, list(np.reshape(arrays[2:], (-1, width))))

    return gates.import_layer(
        kind,
        gates.KERAS,
        list(map(read, ["", "the backward "], directions)),
        bidirectional=len(directions) == 2,
        **settings | gates.activation_setting(kind, activation),
    )


def _from_cudnn(matrix: np.ndarray, units: int) -> np.ndarray:
    """CuDNNLSTM and CuDNNGRU fill each gate's block from a `[units, inputs]` matrix."""
    blocks = np.hsplit(matrix, matrix.shape[1] // units)
    return np.hstack([block.reshape(units, -1).T for block in blocks])


def _refuse_hard_sigmoid_era(weight: ArrayLike) -> None:
    """An array does not tell which Keras wrote it, but an HDF5 dataset's file does."""
    version = getattr(getattr(weight, "file", None), "attrs", {}).get("keras_version", "")
    version = version.decode() if isinstance(version, bytes) else version
    if re.match(r"[01]\.|2\.[012]\.", version):
        raise Unmet(
            "gates that are sigmoids",
            f"weights from Keras {version}, whose default was hard_sigmoid. If the layer had "
            "recurrent_activation='sigmoid', pass its weights as NumPy arrays",
        )
