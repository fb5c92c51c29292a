"""Keras's LSTM, GRU, SimpleRNN and Bidirectional, as layers or as lists of weights."""

from typing import Any

import numpy as np

from nnlib.interop import gates
from nnlib.interop.gates import Foreign, Portable, check_weight

_CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell")
_LAYERS = ("LSTM", "GRU", "SimpleRNN", "RNN", *_CELLS)


def from_keras(source: Any, *, activation: str | None = None) -> Portable:
    """The equivalent of a Keras layer, or of one layer's `get_weights()`.

    A layer's settings are read. Bare weights mean Keras 3's defaults, except that a GRU's bias
    reveals `reset_after`, and that a SimpleRNN needs its `activation`.

    >>> layer = nn.from_keras([np.ones((2, 12)), np.ones((3, 12)), np.ones(12)])
    >>> type(layer).__name__, layer.input_size, layer.hidden_size
    ('LSTM', 2, 3)
    """
    if isinstance(source, list | tuple):
        return _from_weights(_split_directions(source), activation=activation)
    both = type(source).__name__ == "Bidirectional"
    layers = [source.forward_layer, source.backward_layer] if both else [source]
    settings, *backward = map(_read_settings, layers)
    if both:
        _require("merge_mode", source.merge_mode, ("concat",))
        _require("the forward layer's go_backwards", layers[0].go_backwards, (False,))
        for name, value in settings.items():
            _require(f"the backward layer's {name}", backward[0][name], (value,))
    elif getattr(source, "go_backwards", False):
        if source.return_sequences:
            raise ValueError(
                "from_keras cannot represent go_backwards with return_sequences, whose outputs "
                "come last step first. Import layer.get_weights() and call it on x[:, ::-1]."
            )
        settings["reverse"] = True
    if activation is not None:
        _require("activation", activation, (settings["activation"],))
    return _from_weights([layer.get_weights() for layer in layers], **settings)


def _require(name: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"from_keras needs {name} to be {choices}, but it is {value!r}.")


def _read_settings(layer: Any) -> dict[str, Any]:
    cell = getattr(layer, "cell", layer)
    # By name, which needs no import, and also turns away subclasses with other equations.
    for part, known in [(layer, _LAYERS), (cell, _CELLS)]:
        if type(part).__name__ not in known:
            raise TypeError(
                "from_keras needs an LSTM, a GRU, a SimpleRNN, a Bidirectional of one, or a list "
                f"of its weights, but got {type(part).__name__}."
            )
    if not layer.get_weights():
        raise ValueError(f"from_keras needs a built layer, but {layer.name} has no weights yet.")
    config = cell.get_config()
    simple = type(cell).__name__ == "SimpleRNNCell"
    _require("activation", config["activation"], gates.ACTIVATIONS if simple else ("tanh",))
    _require("recurrent_activation", config.get("recurrent_activation", "sigmoid"), ("sigmoid",))
    return {
        "activation": config["activation"],
        "reset_after": config.get("reset_after"),
        "recurrent_dropout": float(config["recurrent_dropout"]),
        "time_major": getattr(layer, "time_major", False),
    }


def _split_directions(weights: Any) -> list[Any]:
    if len(weights) not in (2, 3, 4, 6):
        raise ValueError(
            "from_keras needs one layer's kernel, recurrent_kernel and perhaps bias, twice if it "
            f"is bidirectional, but got arrays of shapes {[np.shape(each) for each in weights]}."
        )
    half = len(weights) // 2
    return [weights] if half == 1 else [weights[:half], weights[half:]]


def _from_weights(
    directions: list[Any], activation: str | None, reset_after: bool | None = None, **settings: Any
) -> Portable:
    directions = [[np.asarray(array) for array in each] for each in directions]
    kernel, recurrent, *bias = directions[0]
    check_weight("from_keras", "kernel", kernel, ("inputs", "gates"))
    check_weight("from_keras", "recurrent_kernel", recurrent, ("units", "gates"))
    units, width = recurrent.shape
    kind = gates.kind_of("from_keras", "recurrent_kernel", width, units)
    if kind == "GRU":
        if reset_after is None:
            reset_after = not bias or bias[0].ndim == 2
        settings["reset_after"] = reset_after
    shapes = {
        "kernel": (len(kernel), width),
        "recurrent_kernel": (units, width),
        "bias": (2, width) if reset_after else (width,),
    }

    def read(way: str, arrays: list[np.ndarray]) -> Foreign:
        for (name, shape), array in zip(shapes.items(), arrays, strict=False):
            check_weight("from_keras", way + name, array, shape)
        return Foreign(arrays[0], arrays[1], list(np.reshape(arrays[2:], (-1, width))))

    return gates.import_layer(
        kind,
        gates.KERAS,
        list(map(read, ["", "the backward "], directions)),
        bidirectional=len(directions) == 2,
        **settings | gates.activation_setting("from_keras", kind, activation),
    )
