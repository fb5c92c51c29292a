"""Running a new model, so that one that is wrong or cannot run never leaves the exporter."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array

from cells.checks import Unmet, describe
from nnlib.interop.extras import import_extra

if TYPE_CHECKING:
    from onnx import ModelProto

# Far above rounding, even as a long sequence amplifies it, and far below a wrong formula.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1


def verify(
    model: "ModelProto", inputs: dict[str, np.ndarray], outputs: dict[str, Array], is_half: bool
) -> None:
    """ONNX Runtime must give `outputs`. `is_half` says that JAX rounded them to half precision."""
    runtime = import_extra("onnxruntime")
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    if size >= 2**31:
        raise Unmet("weights of under 2 GiB, the most that a model's bytes hold", f"{size:,} bytes")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        providers = ["CPUExecutionProvider"]
        session = runtime.InferenceSession(model.SerializeToString(), options, providers)
        results = session.run(None, inputs)
    except Exception as error:  # Its errors have no base class of their own.
        got = f"one on which it fails: {str(error).rstrip('. ')}"
        raise Unmet("a function that ONNX Runtime can run", got, RuntimeError) from error
    for (name, expected), actual in zip(outputs.items(), results, strict=True):
        if difference := _difference(actual, np.asarray(expected), is_half):
            raise Unmet(
                "a model that reproduces the function on the examples",
                f"one whose {name} {difference}. The function may branch on a size, be impure, or "
                "be too sensitive to rounding on these examples",
                RuntimeError,
            )


def _difference(actual: np.ndarray, expected: np.ndarray, is_half: bool) -> str | None:
    if actual.shape != expected.shape:
        return f"is {describe(actual)} in place of {describe(expected)}"
    if actual.dtype.kind != "f":
        # Without the rounding to half precision, a close choice may well go the other way.
        count = 0 if is_half else np.sum(actual != expected)
        return f"differs in {count} of {actual.size} entries" if count else None
    expected = expected.astype(actual.dtype)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    allowed = scale * (_HALF_TOLERANCE if is_half else _TOLERANCE)
    wrong = ~np.isclose(actual, expected, 0, allowed, equal_nan=True)
    return f"is off by {np.abs(actual[wrong] - expected[wrong]).max():.3g}" if wrong.any() else None
