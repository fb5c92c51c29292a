"""A layer's activations as the attributes of one of ONNX's recurrent nodes, and back."""

import math
from typing import Any

from cells.checks import Unmet

Activations = dict[str, str | None]  # A layer's `activation`, and a gated one's `gate_activation`.

# Each of ours as ONNX's name, followed by its alpha and beta if it has them.
_IN_ONNX: dict[str | None, tuple[Any, ...]] = {
    "sigmoid": ("Sigmoid",),
    "tanh": ("Tanh",),
    "relu": ("Relu",),
    "hard_sigmoid": ("HardSigmoid", 1 / 6, 0.5),
    "keras2_hard_sigmoid": ("HardSigmoid", 0.2, 0.5),
    None: ("Affine", 1.0, 0.0),
}
# Runtimes disagree on what an Affine is without them.
_DEFAULT_PARAMETERS = {"hardsigmoid": (0.2, 0.5), "affine": (math.nan, math.nan)}
# The setting that each of a direction's activations stands for.
_ROLES = {
    "LSTM": ["gate_activation", "activation", "activation"],
    "GRU": ["gate_activation", "activation"],
    "RNN": ["activation"],
}
_USUAL: Activations = {"gate_activation": "sigmoid", "activation": "tanh"}


def write(kind: str, activations: Activations, directions: int) -> dict[str, list[Any]]:
    functions = [_IN_ONNX[activations[role]] for role in _ROLES[kind]] * directions
    attributes = {"activations": [name for name, *_ in functions]}
    if parameters := [rest for _, *rest in functions if rest]:
        alphas, betas = map(list, zip(*parameters, strict=True))
        attributes |= {"activation_alpha": alphas, "activation_beta": betas}
    return attributes


def read(kind: str, names: list[str], alphas: list[float], betas: list[float]) -> Activations:
    """Each activation that has parameters takes the next alpha and beta."""
    roles, given = _ROLES[kind], f"{names}, with alphas {alphas} and betas {betas}"
    if not names:
        return {role: _USUAL[role] for role in roles}
    if len(names) not in (len(roles), 2 * len(roles)):
        raise Unmet(f"{len(roles)} activations for each direction", given)
    takers = sum(name.lower() in _DEFAULT_PARAMETERS for name in names)
    if 0 < takers < max(len(alphas), len(betas)):
        raise Unmet("at most one alpha and one beta for each activation that has them", given)

    found: Activations = {}
    unused = iter(alphas), iter(betas)
    for role, name in zip(roles * 2, names, strict=False):
        parameters = list(map(next, unused, _DEFAULT_PARAMETERS.get(name.lower(), ())))
        ours = [each for each in _IN_ONNX if _is_same(_IN_ONNX[each], name, parameters)]
        if not ours:
            known = "Sigmoid, Tanh, Relu, HardSigmoid(0.2 or 1/6, 0.5) and Affine(1, 0)"
            raise Unmet(f"activations among {known}", given)
        if found.setdefault(role, ours[0]) != ours[0]:
            both = ", and for an LSTM's candidate and output" * (kind == "LSTM")
            raise Unmet(f"the same activations in both directions{both}", given)
    return found


def _is_same(function: tuple[Any, ...], name: str, parameters: list[float]) -> bool:
    pairs = zip(function[1:], parameters, strict=False)
    return function[0].lower() == name.lower() and all(abs(a - b) < 1e-6 for a, b in pairs)
