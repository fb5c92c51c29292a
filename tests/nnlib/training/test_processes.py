"""`fit` in a process that is killed, on several devices, and in two processes at once."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from child_process import child_environment

import nnlib as nn

WORKER = Path(__file__).with_name("worker.py")
fit = runpy.run_path(str(WORKER))["fit"]


def start(*arguments, **settings):
    environment = child_environment(JAX_PLATFORMS="cpu", no_grpc_proxy="127.0.0.1", **settings)
    command = [sys.executable, WORKER, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(*processes, status=0):
    """What each process printed last."""
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs if output]


@pytest.fixture(autouse=True, scope="module")
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def alone():
    return fit()


def assert_matches(result, alone, rtol):
    for part in "model", "optimizer_state", "state":
        pairs = zip(*(jax.tree.leaves(getattr(run, part)) for run in (result, alone)), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol / 10)
    np.testing.assert_allclose(result.history.loss, alone.history.loss, rtol=rtol)


def finished(path):
    with pytest.warns(UserWarning, match="finished run"):
        return fit(checkpoint=path, batches=pytest.fail)


def test_a_killed_run_resumes_to_the_same_bits(alone, tmp_path):
    path = tmp_path / "run"
    # A save syncs its draft, renames it, and syncs the folder.
    for function, call, saved in [("fsync", 3, 4), ("replace", 2, 8)]:
        finish(start("die_at", function, call, path), status=-signal.SIGKILL)
        assert nn.load(path, 0, under="step") == saved
        assert len(list(tmp_path.glob(".*.partial"))) == 1
    assert_matches(fit(checkpoint=path), alone, rtol=0)
    assert os.listdir(tmp_path) == ["run"]


def test_four_devices_match_one_and_only_sum_gradients(alone, tmp_path):
    flags = f"--xla_dump_to={tmp_path}/hlo --xla_dump_hlo_module_re=train_step"
    [report] = finish(start("four_devices", tmp_path, XLA_FLAGS=flags))

    # Sums are taken in another order.
    assert_matches(finished(tmp_path / "run"), alone, rtol=1e-4)
    assert report["rows"] == [2, 2]
    assert report["kept"] == [8, 4, True]
    assert "4 devices, but got float64[6] at batch['x']" in report["error"]

    programs = [file.read_text() for file in tmp_path.glob("hlo/*after_optimizations.txt")]
    assert len(programs) == 4  # One for each call of fit.
    for program in programs:
        assert not re.search("all-gather|all-to-all|collective-permute|reduce-scatter", program)
        results = "".join(re.findall(r"= (.*) all-reduce\(", program))
        # The weights' shapes, and scalars: the loss and its count of live steps.
        assert {"3,3"} <= set(re.findall(r"\[(.*?)\]", results)) <= {"", "3", "2,3", "3,2", "3,3"}


@pytest.mark.slow
def test_two_processes_match_one_and_only_the_first_writes(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    first, second = finish(*(start("one_of_two", process, port, tmp_path) for process in (0, 1)))

    assert_matches(finished(tmp_path / "run"), alone, rtol=1e-4)
    assert first["loss"] == second["loss"]
    assert first["paused"] == second["paused"] == 4
    assert first["kept"] == second["kept"] == [8, 4, True]
    assert (first["writes"], second["writes"]) == (3, 0)
    assert first["errors"] == ["FileExistsError", "ValueError"]
    assert second["errors"] == ["RuntimeError", "ValueError"]
