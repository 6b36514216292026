"""Files of each release open whole, and give the verdicts that they gave then."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from safetensors import safe_open

from parity.report import read_results

WRITTEN = "reports/results.json"
FAILING = "cases.py::row_sums[width=13]-jax-pair-2-float32-none-auto"
STORED = ["results.json", "results-known.json", "results-compared.json"]
VERDICT = [
    *("id", "op", "case", "backend", "engine", "world_size", "dtype", "optimizer", "mode"),
    *("seed", "steps", "status", "checks", "first_divergence"),
]
each_side = pytest.mark.parametrize(("name", "status"), [("right", 0), ("wrong", 1)])


def jobs_in(path):
    return {job["id"]: job for job in json.loads(path.read_text())["results"]}


def only(record, names):
    return {name: record[name] for name in names}


def assert_holds(found, stored, where=""):
    """Every stored value is in `found`, which is JSON or a loaded record, and may have more."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            field = found[name] if isinstance(found, dict) else getattr(found, name)
            assert_holds(field, value, f"{where}.{name}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), where
        for index, value in enumerate(stored):
            assert_holds(found[index], value, f"{where}[{index}]")
    else:
        assert found == stored, where


def assert_same_verdict(found, stored):
    """Wording, timings and the figures of a new run are free to change."""
    plan = [only(each, ["name", "shape", "state", "local_shapes"]) for each in stored["plan"]]
    assert_holds(found, {**only(stored, VERDICT), "plan": plan}, stored["id"])


def assert_same_run(found, stored):
    assert list(found) == list(stored)
    for job in stored:
        assert_same_verdict(found[job], stored[job])


@pytest.mark.parametrize("name", STORED)
def test_results_load_with_every_field(folder, name):
    stored = json.loads((folder / name).read_text())
    assert stored.pop("schema") == 1
    assert_holds(read_results(str(folder / name)), stored)


def test_report_keeps_every_field_and_writes_every_format(folder, shell):
    shell("parity report results.json --baseline results.json --out merged")
    stored = json.loads((folder / "results.json").read_text())
    del stored["schema"]
    out = folder / "merged"
    assert_holds(json.loads((out / "results.json").read_text()), stored)

    assert (out / "matrix-jax.csv").read_text().splitlines() == [
        "op,placement,forward,outputs,loss,gradient,update,state,replicas,checkpoint",
        "mlp,pass,pass,,pass,pass,pass,pass,pass,not-run",
        "Sum,,,fail,,,,,,",
    ]
    tests = ElementTree.parse(out / "junit.xml").findall("testsuite/testcase")
    assert [test.get("name") for test in tests] == [job["id"] for job in stored["results"]]
    assert [test.get("name") for test in tests if test.find("failure") is not None] == [FAILING]
    assert "row_sums" in (out / "summary.md").read_text().replace("\\", "")
    assert "<html" in (out / "index.html").read_text()


def test_a_job_that_newly_fails_against_a_stored_baseline_gives_status_1(shell):
    assert FAILING in shell("parity report results.json --baseline results-known.json", status=1)


@each_side
def test_traces_give_the_same_verdict_on_every_tensor(folder, shell, name, status):
    shell(f"parity compare reference.safetensors {name}.safetensors", status)
    (found,) = jobs_in(folder / WRITTEN).values()
    stored = jobs_in(folder / "results-compared.json")[found["id"]]
    assert_same_verdict(found, stored)

    rows = {(row["step"], row["check"], row["name"]): row for row in found["tensors"]}
    for old in stored["tensors"]:
        new = rows[old["step"], old["check"], old["name"]]
        assert_holds(new, only(old, ["status", "shape", "max_abs", "max_abs_index"]), old["name"])
        if old["floor"]:  # it comes from the stored calibration, by a formula that may be refined
            assert old["floor"] / 2 <= new["floor"] <= old["floor"] * 2


def test_a_new_recording_is_judged_against_a_stored_reference(folder, shell, monkeypatch):
    (new := folder / "new").mkdir()
    monkeypatch.chdir(new)
    runpy.run_path(str(folder / "record.py"))
    assert {each.name for each in new.iterdir()} == {e.name for e in folder.glob("*.safetensors")}
    monkeypatch.chdir(folder)
    shell("parity compare reference.safetensors new/wrong.safetensors --atol 1e-5 --rtol 0", 1)
    (found,) = jobs_in(folder / WRITTEN).values()
    stored = jobs_in(folder / "results-compared.json")
    (wrong,) = (job for job in stored.values() if job["status"] == "fail")
    assert_holds(found, only(wrong, ["checks", "first_divergence"]))


@pytest.mark.needs("jax")
def test_known_failures_and_a_json_layout_give_the_same_run(folder, shell):
    files = "--layout layout.json --known-failures known-failures.toml"
    shell(f"parity run cases.py --steps 1 -n 1 {files}")
    found = jobs_in(folder / WRITTEN)
    assert_same_run(found, jobs_in(folder / "results-known.json"))
    assert "The columns that are left over" in found[FAILING]["message"]


@pytest.mark.needs("jax")
def test_a_toml_layout_gives_the_same_plan_and_a_failure_gives_status_1(folder, shell):
    shell("parity run cases.py --steps 1 -n 1 --layout layout.toml", status=1)
    stored = jobs_in(folder / "results-known.json")
    stored[FAILING] = jobs_in(folder / "results.json")[FAILING]
    assert_same_run(jobs_in(folder / WRITTEN), stored)


@pytest.mark.needs("torch")
@each_side
@pytest.mark.parametrize("version", [1, 2])
def test_a_script_recording_gives_the_same_verdict(
    later, shell, monkeypatch, name, status, version
):
    if version == 2:
        shutil.copytree(Path(__file__).parent / "recording-2", later, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    stored = jobs_in(later / "results.json")[f"{name} against python train.py"]
    shell(stored["reproduce"], status)
    assert_same_verdict(jobs_in(later / WRITTEN)[stored["id"]], stored)


@each_side
def test_packed_traces_give_the_verdict_of_plain_ones(later, shell, name, status):
    with safe_open(later / f"{name}.safetensors", "numpy") as file:
        assert file.metadata()["parity_format"] == "2"
    shell(f"parity compare reference.safetensors {name}.safetensors", status)
    (found,) = jobs_in(later / WRITTEN).values()
    stored = jobs_in(later.parent / "results-compared.json")[found["id"]]
    assert_same_verdict(found, stored)
    rows = {(row["step"], row["check"], row["name"]): row for row in found["tensors"]}
    for old in stored["tensors"]:
        assert_holds(rows[old["step"], old["check"], old["name"]], only(old, ["status", "shape"]))


def test_an_unfinished_run_is_reported_with_every_field(later, shell):
    (journal,) = (later / "unfinished").iterdir()
    header, *jobs = map(json.loads, journal.read_text().splitlines())
    shell("parity report unfinished")
    stored = {"partial": True, "environment": header["environment"], "results": jobs}
    assert_holds(json.loads((later / WRITTEN).read_text()), stored)
    assert [each["status"] for each in jobs] == ["pass", "fail"]
