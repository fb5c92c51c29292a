"""The command, with real child processes that pass, differ, crash and hang."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from child_process import child_environment

from cells.backends import native, records
from cells.backends.job import Target
from nnlib.check import command, trial
from nnlib.check.cases import SETTINGS, Case, cases_for

pytestmark = pytest.mark.cpu_kernel


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNLIB_CACHE", str(tmp_path / "cache"))


def check(*arguments):
    """The exit status, and the report's section for each kernel."""
    script = Path(__file__).with_name("faulty_kernels.py")
    environment = child_environment(JAX_PLATFORMS="cpu")
    done = subprocess.run(
        [sys.executable, script, *arguments], env=environment, capture_output=True, text=True
    )
    assert "AssertionError" not in done.stderr and done.stdout, done.stderr
    return done.returncode, {part.split()[0]: part for part in done.stdout.split("### ")[1:]}


def record_of(kernel):
    return records.find(kernel, *records.device_models(Target("cpu")))


def test_a_kernel_that_passes_is_timed_and_recorded():
    status, report = check("native", "hopper")
    record = record_of("native")
    assert status == 0 and record.failure is None and "**Passed** 2 cases" in report["native"]
    assert record.compared == ("gru cells", "lstm cells")
    (timing,) = record.timings
    header, _, row = (line for line in report["native"].splitlines() if line.startswith("|"))
    assert row.startswith(f"| lstm | float32 | 3, 2, 4 | {1e3 * timing.kernel_seconds:.3f} |")
    assert f" {timing.speedup:.2f}x " in row and row.count("|") == header.count("|")
    assert ("PyTorch ms" in header) == bool(find_spec("torch"))
    assert "Not run: JAX finds no device" in report["hopper"]


@pytest.mark.slow
def test_each_fault_is_reported_and_recorded_and_the_next_kernel_still_runs():
    faults = {"crashes": "Segmentation fault", "raises": "ILLEGAL", "differs": "error 0.001,"}
    status, report = check(*faults, "refuses")
    assert status == 1
    for kernel, fault in faults.items():
        failure = record_of(kernel).failure
        assert fault in failure and "gru, float32, T = 5" in failure and failure in report[kernel]
    assert "Not run: it needs another processor" in report["refuses"] and not record_of("refuses")


@pytest.mark.slow
def test_a_kernel_that_hangs_is_ended_and_recorded():
    status, report = check("hangs", "--timeout", "3")
    assert status == 1 and "no answer in 3 seconds" in report["hangs"]
    assert record_of("hangs").failure in report["hangs"]


@pytest.mark.parametrize("error", [np.nan, np.inf, 2e-4])
def test_an_error_that_is_too_large_or_not_a_number_is_a_failure(error, monkeypatch):
    monkeypatch.setattr(
        command, "in_child", lambda *_: (trial.Outcome(error=e) for e in [0, error])
    )
    outcomes, failure = command._run_cases("native", trial.Device("cpu", 0, "any"), 1)
    assert len(outcomes) == 2 and failure.startswith(f"relative error {error:.2g}")


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_case_has_the_setting_that_it_is_recorded_as(setting, monkeypatch):
    def stop(job, target):
        raise LookupError(records.features(job))

    monkeypatch.setattr(native, "unsupported_reason", stop)
    with pytest.raises(LookupError) as stopped:
        trial._try_case("native", Case(SETTINGS[setting][0], "float32", 2, 2, 22, setting=setting))
    assert stopped.value.args[0][1:] == [setting]


@pytest.mark.parametrize(
    "case",
    [Case("custom", "float16", 7, 3, 5, setting="parameters")]
    + [case for case in cases_for("cpu") if case.cell in native.FUNCTIONS],
    ids=str,
)
def test_the_kernels_pass_a_custom_cell_and_the_functions(case):
    assert 0 <= trial._try_case("native", case).error < trial.tolerance(case, "cpu")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["hoper"], "no kernel 'hoper'"), (["--timeout=0"], "above 0")]
)
def test_a_bad_argument_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_is_reported_before_any_work(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.raises(SystemExit, match="Set NNLIB_CACHE"):
        command.main([])
