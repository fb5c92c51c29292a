import jax
import numpy as np
import pytest


@pytest.fixture(scope="session")
def run():
    """Runs a model in ONNX Runtime, on its inputs in order or by name."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def run(model, *inputs, **named):
        providers = ["CPUExecutionProvider"]
        session = runtime.InferenceSession(model.SerializeToString(), options, providers)
        names = [each.name for each in session.get_inputs()]
        arrays = jax.tree.leaves(inputs) or [named[name] for name in names]
        return session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))

    return run


@pytest.fixture(scope="session")
def assert_agree(run):
    """Checks that a model is valid, and gives what a function does."""
    onnx = pytest.importorskip("onnx")

    def assert_agree(model, function, *inputs, atol=1e-5, rtol=0):
        onnx.checker.check_model(model, full_check=True)
        expected = jax.tree.leaves(function(*inputs))
        for output, a, b in zip(model.graph.output, run(model, *inputs), expected, strict=True):
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=output.name, strict=True)

    return assert_agree
