import pytest
from small_run import fit


@pytest.fixture(scope="module")
def whole():
    """The small run, with nothing to interrupt it."""
    return fit(validate=lambda model: model["w"][0])


@pytest.fixture
def path(tmp_path):
    """A file in a folder that does not exist yet."""
    return tmp_path / "runs" / "run.safetensors"
