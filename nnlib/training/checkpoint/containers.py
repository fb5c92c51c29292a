"""A container as an entry, and back. A file can name only nnlib's own classes."""

import sys
from collections.abc import Iterator

from jaxtyping import PyTree

from cells.checks import Unmet
from cells.quantized import Quantized
from nnlib.layers.layer import Layer
from nnlib.optim.transformations import ProgramState
from nnlib.training.checkpoint import settings
from nnlib.training.checkpoint.tensor_file import Damaged
from nnlib.training.checkpoint.versions import Entry, too_new
from nnlib.training.paths import Node

Classes = dict[str, type]


def own_classes() -> Classes:
    """nnlib's layers, its public named tuples and its optimizers' state, by name."""

    def descendants(cls: type) -> Iterator[type]:
        child: type
        for child in cls.__subclasses__():
            yield from (child, *descendants(child))

    layers = [cls for cls in descendants(Layer) if cls.__module__.startswith("nnlib.")]
    public = vars(sys.modules["nnlib"]).values()  # It imports this module, so is not imported here.
    tuples = [cls for cls in public if isinstance(cls, type) and issubclass(cls, tuple)]
    return {cls.__name__: cls for cls in (*layers, *tuples, ProgramState, Quantized)}


def encode(node: Node, classes: Classes) -> Entry:
    value, cls = node.value, type(node.value)
    if value is None:
        return {"kind": "none"}
    if cls in (list, tuple):
        return {"kind": cls.__name__}
    if isinstance(value, dict):
        keys = {str(key): key for key in value if not isinstance(key, str)}
        if not keys:
            return {"kind": "dict"}
        typed = [settings.as_json(keys.get(text, text)) for text in node.keys or ()]
        return {"kind": "dict", "keys": typed}
    if _is_own(value, classes):
        return {"kind": "nnlib", "class": cls.__name__, "settings": settings.encode(node)}
    return {"kind": "object", "settings": settings.encode(node)}


def decode(name: str, entry: Entry, children: dict[str, PyTree], classes: Classes) -> PyTree:
    stored = entry.get("settings", {})
    plain = {k: settings.from_json(v) for k, v in stored.items() if not settings.holds_code(v)}
    match entry["kind"]:
        case "none":
            return None
        case "list":
            return list(children.values())
        case "tuple":
            return tuple(children.values())
        case "dict" if "keys" in entry:
            if settings.holds_code(entry["keys"]):
                raise needs_like(f"the type of the keys of {name or 'the root'}")
            return dict(zip(map(settings.from_json, entry["keys"]), children.values(), strict=True))
        case "dict" | "object":
            return children | plain
    cls = _class_of(name, entry, classes)
    if missing := stored.keys() - plain.keys():
        raise needs_like(f"{name}/{min(missing)}")
    _check_known(name, cls, [*children, *stored])
    return cls(**children, **plain)


def differences(entry: Entry, like: Node, classes: Classes) -> Iterator[str]:
    """How the saved container means something other than `like` does."""
    stored = entry.get("settings", {})
    both_own = entry["kind"] == "nnlib" and _is_own(like.value, classes)
    if both_own and isinstance(like.value, Layer):
        cls = _class_of(like.path, entry, classes)
        if cls is not type(like.value):
            yield f"its {like.path or 'root'} is {cls.__name__}, not {type(like.value).__name__}"
            return
        _check_known(like.path, cls, list(stored))
    yield from settings.differences(stored, like, complete=both_own)


def is_container(entry: Entry) -> bool:
    if not isinstance(entry.get("settings", {}), dict):
        raise Damaged("a container's settings have no names")
    if entry["kind"] == "nnlib" and not isinstance(entry["class"], str):
        raise Damaged("a class has no name")
    return entry["kind"] in ("none", "list", "tuple", "dict", "nnlib", "object")


def is_layer(entry: Entry, classes: Classes) -> bool:
    return entry["kind"] == "nnlib" and issubclass(classes.get(entry["class"], object), Layer)


def needs_like(name: str) -> Unmet:
    return Unmet(f"like= to supply {name}, which is code that a file cannot hold", "no like")


def _is_own(value: object, classes: Classes) -> bool:
    return classes.get(type(value).__name__) is type(value)


def _class_of(name: str, entry: Entry, classes: Classes) -> type:
    if entry["class"] not in classes:
        raise too_new(f"the class {entry['class']!r:.40} at {name or 'the root'}")
    return classes[entry["class"]]


def _check_known(name: str, cls: type, fields: list[str]) -> None:
    known = getattr(cls, "_fields", None) or getattr(cls, "__dataclass_fields__", ())
    for field in fields:
        if field not in known:
            raise too_new(f"a {cls.__name__} with {name}/{field:.40}")
