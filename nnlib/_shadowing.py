"""nnlib's second package is `cells`, a name that a user's own file may well have."""

from importlib.util import find_spec

if (_found := find_spec("cells")) and not (
    _found.submodule_search_locations and find_spec("cells.recur")
):
    raise ImportError(
        f"nnlib needs its own package `cells`, but Python finds {_found.origin} first. Rename that."
    )
