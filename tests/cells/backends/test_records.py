"""A kernel is the default only where CI runs it, or a record says that it passed and was faster."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_jobs import cpu_kernels, random_job
from recurrent_oracle import make, normal

from cells.backends import choice, native, records
from cells.backends.job import Target
from cells.backends.records import Record, Timing, source
from cells.backends.timeline import Timeline

COMPARED = "lstm cells", "gru cells", "zoneout"
H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB"
JOB = replace(random_job(make("lstm", 3, 64), Timeline(), steps=100, batch=8), h_scale=None)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """Empty folders of records, and two GPU kernels that can run anything."""
    monkeypatch.setenv("NNLIB_CACHE", str(tmp_path / "user"))
    monkeypatch.setattr(records, "SHIPPED", tmp_path / "shipped")
    willing = SimpleNamespace(unsupported_reason=lambda *_: None, why_not_auto=lambda *_: None)
    monkeypatch.setitem(choice.KERNELS, "cuda", ["hopper", "other"])
    for name in choice.KERNELS["cuda"]:
        monkeypatch.setitem(choice.BACKENDS, name, willing)


def timing(speedup, shape=(100, 8, 64), cell="lstm", dtype="float32"):
    return Timing(cell, dtype, *shape, 1.0, speedup)


def store(*timings, kernel="hopper", device=H100, folder=None, **changes):
    record = Record(*records.identity(kernel, device), None, COMPARED, timings or (timing(2),))
    path = (folder or records.user_folder()) / records.file_name(kernel, device)
    path.parent.mkdir(exist_ok=True)
    path.write_text(record._replace(**changes).to_json())
    return path


def chosen(job=JOB, models=(H100,), requested="auto"):
    devices = tuple(SimpleNamespace(device_kind=model) for model in models)
    return choice.choose(requested, job, Target("cuda", devices))


def test_without_a_record_auto_names_the_command_and_a_kernel_runs_only_by_name():
    assert chosen().name == "xla" and "run `python -m nnlib.check`" in chosen().reason
    assert chosen(requested="hopper").name == "hopper"


def test_every_model_that_the_program_may_run_on_needs_a_record():
    store()
    assert chosen(models=[H100, H100]).name == "hopper"
    assert [chosen(models=models).name for models in ([A100], [H100, A100], [])] == ["xla"] * 3
    store(device=A100)
    assert chosen(models=[H100, A100]).name == "hopper"


@pytest.mark.parametrize("change", [{"jax": "0.1"}, {"source": "0" * 64}, {"failure": "it hung"}])
def test_a_record_counts_only_if_it_passed_with_this_jax_and_source(change):
    store(**change)
    assert chosen().name == "xla"


@pytest.mark.parametrize(
    ("kind", "options", "missing"),
    [
        ("gru", {"zoneout": 0.1}, None),
        ("coupled", {}, "custom cells"),
        ("lstm", {"activation": "relu"}, "custom cells"),
        ("lstm", {"zoneout": 0.1, "layer_norm": True}, "layer_norm"),
    ],
)
def test_a_record_proves_only_the_kinds_of_cell_and_setting_that_were_compared(
    kind, options, missing
):
    store()
    job = random_job(make(kind, **options), Timeline())
    backend = chosen(replace(job, h_scale=None))
    assert (
        f"not try hopper with {missing}" in backend.reason if missing else backend.name == "hopper"
    )
    assert chosen(job).name == "xla"  # It has recurrent dropout.


def test_a_renamed_record_does_not_count():
    store(device=A100).rename(records.user_folder() / records.file_name("hopper", H100))
    assert chosen().name == "xla"


def test_the_nearest_shape_of_the_same_dtype_decides_by_its_worst_cell():
    short, wide = (4, 8, 64), (100, 1024, 64)
    store(timing(3), timing(0.9, short), timing(2, wide), timing(0.8, wide, "gru"))

    def at(steps, batch, dtype="float32"):
        return chosen(replace(JOB, x=jax.ShapeDtypeStruct((steps, batch, 3), dtype))).name

    assert [at(100, 8), at(5000, 1), at(30, 60)] == ["hopper"] * 3
    assert [at(1, 8), at(15, 8), at(100, 200), at(100, 8, "bfloat16")] == ["xla"] * 4


@pytest.mark.parametrize(("speedup", "expected"), [(1.5, "hopper"), (3, "other")])
def test_of_two_kernels_auto_takes_the_faster(speedup, expected):
    store(timing(2))
    store(timing(speedup), kernel="other")
    assert chosen().name == expected


def test_a_shipped_record_serves_until_the_users_own_says_otherwise():
    store(folder=records.SHIPPED)
    assert chosen().name == "hopper"
    store(failure="it hung", source="of an older release")
    assert chosen().name == "hopper"
    store(failure="it hung")
    assert chosen().name == "xla" and "it hung" in chosen().reason


NONSENSE = st.sampled_from([None, "", "1", [], [[]], {}, 0, -1, float("nan"), float("inf")])


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_record_only_means_xla(data):
    path = store()
    text, fields = path.read_text(), json.loads(path.read_text())
    match data.draw(st.sampled_from(["cut", "bytes", "whole", "drop", "field"])):
        case "cut":
            path.write_text(text[: data.draw(st.integers(0, len(text) - 2))])
        case "bytes":
            path.write_bytes(data.draw(st.binary() | st.just(b"[" * 100_000)))
        case "whole":
            path.write_text(json.dumps(data.draw(NONSENSE)))
        case damage:
            part = data.draw(st.sampled_from([fields, fields["timings"][0]]))
            name = data.draw(st.sampled_from(sorted(part.keys() - {"cell"})))
            old = part.pop(name)
            if damage == "field":
                part[name] = data.draw(NONSENSE.filter(lambda new: new != old))
            path.write_text(json.dumps(fields))
    assert chosen().name == "xla"


@pytest.mark.cpu_kernel
def test_the_cpu_kernel_needs_a_record_only_where_ci_does_not_run_it(monkeypatch):
    layer, x = make("gru"), normal(3, 5, 3)
    here = {"kernel": "native", "device": records.device_models(Target("cpu"))[0]}

    def runs_the_kernel():
        in_program = bool(cpu_kernels(jax.jit(lambda x: layer(x)).lower(x)))
        assert in_program == (layer.backend_for(x).name == "native")
        return in_program

    store(failure="it differs", **here)
    assert not runs_the_kernel()
    store(timing(0.5), **here)
    assert runs_the_kernel()
    monkeypatch.setattr(choice, "RUN_BY_CI", set())
    assert not runs_the_kernel()
    store(timing(2), **here)
    assert runs_the_kernel()


@pytest.mark.cpu_kernel
def test_a_functions_kernel_needs_a_record_that_has_tried_it(monkeypatch):
    here = {"kernel": "native", "device": records.device_models(Target("cpu"))[0]}

    def chosen():
        return [name for name in native.FUNCTIONS if choice.cpu_kernel(name, Target("cpu"))]

    store(failure="it differs", **here)
    assert not chosen()
    monkeypatch.setattr(choice, "RUN_BY_CI", set())
    store(compared=("linear_recurrence",), **here)
    assert chosen() == ["linear_recurrence"]


@pytest.mark.parametrize(
    ("edited", "matters"),
    [
        ("backends/hopper/kernels.py", True),  # Imported inside a function.
        ("backends/backward.py", True),
        ("equations.py", True),
        ("backends/native/team.py", False),
        ("backends/choice.py", False),
    ],
)
def test_the_digest_covers_what_a_kernel_imports(edited, matters, tmp_path, monkeypatch):
    before = source.source_digest("cells.backends.hopper")
    shutil.copytree(source.ROOT / "cells", tmp_path / "cells")
    with open(tmp_path / "cells" / edited, "a") as file:
        file.write("EDITED = True\n")
    monkeypatch.setattr(source, "ROOT", tmp_path)
    assert (source.source_digest.__wrapped__("cells.backends.hopper") != before) == matters
