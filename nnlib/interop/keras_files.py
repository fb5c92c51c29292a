"""What an HDF5 file tells about the layer whose weights it holds. An array tells nothing."""

import json
import re
from typing import Any

from cells.checks import Unmet

# Our settings, and Keras's names for them.
IN_KERAS = {
    "activation": "activation",
    "gate_activation": "recurrent_activation",
    "reset_after": "reset_after",
}


def completed_from_file(
    weight: Any, kind: str, has_bias: bool, stated: dict[str, Any]
) -> dict[str, Any]:
    """`stated`, with what the file's model says of the rest, or else its version's defaults."""
    attributes = getattr(getattr(weight, "file", None), "attrs", {})
    version, model = (_text(attributes.get(name, "")) for name in ("keras_version", "model_config"))
    configs = _configs_of("SimpleRNN" if kind == "RNN" else kind, model)
    if not configs and kind != "RNN":
        configs = _defaults_of(version)
    settings = dict(stated)
    for setting, theirs in IN_KERAS.items():
        if setting in stated or (setting == "reset_after" and (has_bias or kind != "GRU")):
            continue
        values = [config[theirs] for config in configs if theirs in config]
        if any(value != values[0] for value in values):
            needed = "the layer itself" if setting == "reset_after" else f"{setting}="
            raise Unmet(needed, f"weights from Keras {version}, where {theirs} is among {values}")
        if values:
            settings[setting] = values[0]
    if re.match(r"[012]\.", version):
        settings |= {k: "keras2_hard_sigmoid" for k, v in settings.items() if v == "hard_sigmoid"}
    return settings


def _configs_of(kind: str, model: str) -> list[dict[str, Any]]:
    """Those of all the model's layers and cells of this kind, however they are nested."""
    configs = []

    def note(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("class_name") in (kind, f"{kind}Cell"):
            config = entry["config"]
            if "inner_activation" in config:  # Keras 1's name.
                config["recurrent_activation"] = config["inner_activation"]
            configs.append({"reset_after": False} | config)
        return entry

    json.loads(model or "{}", object_hook=note)
    return configs


def _defaults_of(version: str) -> list[dict[str, Any]]:
    old = {"recurrent_activation": "hard_sigmoid", "reset_after": False}
    if version == "2.2.4-tf":  # TensorFlow 1.13 to 2.1 all wrote this, across the change.
        return [old, {"recurrent_activation": "sigmoid", "reset_after": True}]
    return [old] if re.match(r"[01]\.|2\.[012]\.", version) else []


def _text(attribute: str | bytes) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else attribute
