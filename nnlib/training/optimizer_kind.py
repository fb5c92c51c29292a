"""Telling optimizers apart whose states look alike, such as Adam and centred RMSProp.

An optimizer is a pair of closures with no name, so this looks at what they close over.
"""

import inspect
import types

from nnlib.pointwise.programs import StateProgram

# These hold a rate and no statistics, and a run may change its rate.
_RATES = "scale_by_learning_rate", "scale_by_schedule"


def optimizer_kind(optimizer: object) -> list[str]:
    """The names of its state programs and optax's `scale_by_*` rules, as far as they show."""
    names, seen, pending = set(), {}, [optimizer]
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, StateProgram):
            names.add(part.name)
        elif isinstance(part, tuple | list):
            pending += part
        elif isinstance(part, dict):
            pending += part.values()
        elif isinstance(part, types.MethodType):
            pending.append(part.__self__)
        elif not _is_from_a_library(part):
            continue  # A user's function may close over anything, even optimizers that it ignores.
        elif isinstance(part, types.FunctionType):
            maker = part.__qualname__.partition(".")[0]
            if maker.startswith("scale_by_") and maker not in _RATES:
                names.add(maker)
            closure = inspect.getclosurevars(part).nonlocals
            pending += closure.values()
            # optax.inject_hyperparams holds the function that makes its optimizer.
            if _is_from_a_library(factory := closure.get("inner_factory")):
                names.add(getattr(factory, "__name__", ""))
        elif hasattr(part, "update"):  # Such as optax.MultiSteps.
            pending += getattr(part, "__dict__", {}).values()
    return sorted(names)


def _is_from_a_library(part: object) -> bool:
    return str(getattr(part, "__module__", "")).startswith(("optax.", "nnlib.optim."))
