"""Keras's LSTM, GRU, SimpleRNN and Bidirectional, as layers or as lists of weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from cells.activations import ACTIVATIONS, activate
from cells.checks import Unmet, naming_errors
from nnlib.interop import gates
from nnlib.interop.checks import check_activation_is_given, check_choice, check_weight
from nnlib.interop.gates import ForeignWeights, StandardLayer
from nnlib.interop.keras_files import IN_KERAS, completed_from_file

_CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell")
_LAYERS = ("LSTM", "GRU", "SimpleRNN", "RNN", *_CELLS)
_NAMES = [name or "linear" for name in ACTIVATIONS]


@naming_errors
def from_keras(
    source: Any,
    *,
    activation: str | None = None,
    gate_activation: str | None = None,
    drop_stored_state: bool = False,
) -> StandardLayer:
    """The equivalent of a Keras layer, or of one layer's `get_weights()`.

    A layer's settings are read. For bare weights, `activation` and `gate_activation` say what
    Keras's `activation` and `recurrent_activation` were. Datasets of an HDF5 file default to what
    that file tells. Arrays default to tanh and sigmoid, so for those from before Keras 2.3, say
    `gate_activation="keras2_hard_sigmoid"`. A SimpleRNN's activation has no default. The bias
    reveals a GRU's `reset_after` and cuDNN's layout. Arrays with no bias get `reset_after=True`.

    A layer here holds no state, so a `stateful` one is refused. Say `drop_stored_state`, and pass
    each call's state to the next yourself.

    >>> layer = nn.from_keras([np.ones((2, 12)), np.ones((3, 12)), np.ones(12)])
    >>> type(layer).__name__, layer.input_size, layer.hidden_size
    ('LSTM', 2, 3)
    """
    names = {"activation": activation, "gate_activation": gate_activation}
    stated = {setting: name for setting, name in names.items() if name is not None}
    if isinstance(source, list | tuple):
        return _from_weights(_split_directions(source), stated)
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
            check_choice(f"the backward layer's {name}", backward[0].get(name), [value])
    elif getattr(source, "go_backwards", False):
        if source.return_sequences:
            raise Unmet(
                "outputs in the order of the inputs",
                "go_backwards with return_sequences, whose outputs come last step first. "
                "Import layer.get_weights() and call it on x[:, ::-1]",
            )
        settings["reverse"] = True
    for setting, name in stated.items():
        check_choice(f"{setting}, as in the layer,", name, [settings.get(setting)])
    return _from_weights([layer.get_weights() for layer in layers], settings)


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
    settings = {
        "recurrent_dropout": float(config["recurrent_dropout"]),
        "time_major": getattr(layer, "time_major", False),
    }
    for setting, theirs in IN_KERAS.items():
        if theirs in config:
            settings[setting] = config[theirs]
        if config.get(theirs) == "hard_sigmoid":
            settings[setting] = _which_hard_sigmoid(getattr(cell, theirs), layer.weights[0])
    return settings


def _which_hard_sigmoid(function: Callable[[Any], Any], weight: Any) -> str:
    """Keras 3 changed the slope and kept the name. `weight` yields a tensor of its back end."""
    at_two = float(function(weight[0, :1] * 0 + 2)[0])
    for name in "hard_sigmoid", "keras2_hard_sigmoid":
        if abs(activate(name, jnp.float32(2)) - at_two) < 0.01:
            return name
    raise Unmet("a hard_sigmoid with a slope of 1/6 or 0.2", f"one that is {at_two:.3g} at 2")


def _split_directions(weights: Sequence[ArrayLike]) -> list[Sequence[ArrayLike]]:
    if len(weights) not in (2, 3, 4, 6):
        raise Unmet(
            "one layer's kernel, recurrent_kernel and perhaps bias, twice if it is bidirectional",
            f"arrays of shapes {[np.shape(each) for each in weights]}",
        )
    half = len(weights) // 2
    return [weights] if half == 1 else [weights[:half], weights[half:]]


def _from_weights(given: list[Sequence[ArrayLike]], settings: dict[str, Any]) -> StandardLayer:
    directions = [[np.asarray(array) for array in each] for each in given]
    kernel, recurrent, *bias = directions[0]
    check_weight("kernel", kernel, ("inputs", "gates"))
    check_weight("recurrent_kernel", recurrent, ("units", "gates"))
    units, width = recurrent.shape
    kind = gates.kind_of("recurrent_kernel", width, units)
    cudnn = kind != "RNN" and bool(bias) and bias[0].shape == (2 * width,)
    if not cudnn:  # Its activations were always the usual ones.
        settings = completed_from_file(given[0][0], kind, bool(bias), settings)
    check_activation_is_given(kind, settings.get("activation"), _NAMES)
    if kind == "RNN" and "gate_activation" in settings:
        raise Unmet("no gate_activation for a SimpleRNN", repr(settings["gate_activation"]))
    for setting in {"activation", "gate_activation"} & settings.keys():
        check_choice(setting, settings[setting], _NAMES)
        settings[setting] = None if settings[setting] == "linear" else settings[setting]
    reset_after = False
    if kind == "GRU":
        by_bias = cudnn or not bias or bias[0].ndim == 2
        reset_after = settings.setdefault("reset_after", by_bias)
    shapes = {
        "kernel": (len(kernel), width),
        "recurrent_kernel": (units, width),
        "bias": (2 * width,) if cudnn else (2, width) if reset_after else (width,),
    }

    def read(way: str, arrays: list[np.ndarray]) -> ForeignWeights:
        for (name, shape), array in zip(shapes.items(), arrays, strict=False):
            check_weight(way + name, array, shape)
        kernel, recurrent = (_from_cudnn(each, units) if cudnn else each for each in arrays[:2])
        return ForeignWeights(kernel, recurrent, list(np.reshape(arrays[2:], (-1, width))))

    return gates.import_layer(
        kind,
        gates.KERAS,
        list(map(read, ["", "the backward "], directions)),
        bidirectional=len(directions) == 2,
        **settings,
    )


def _from_cudnn(matrix: np.ndarray, units: int) -> np.ndarray:
    """CuDNNLSTM and CuDNNGRU fill each gate's block from a `[units, inputs]` matrix."""
    blocks = np.hsplit(matrix, matrix.shape[1] // units)
    return np.hstack([block.reshape(units, -1).T for block in blocks])
