"""From targets, flags and files to jobs, with no worker."""

import json
import shlex

import numpy as np
import pytest
import safetensors.numpy

import parity
from parity.core import axes
from parity.core.cases import Options
from parity.core.errors import UsageError, in_reference, summary_of
from parity.core.files.data import read_data
from parity.core.files.layout import read_layout
from parity.core.jobs import Case, Job, Source
from parity.core.mesh import Mesh
from parity.core.records import Divergence
from parity.core.results import Results
from parity.session import known_failures
from parity.session.outcome import exit_status
from parity.session.selection.expand import catalogue_jobs, jobs_for, matching
from parity.session.selection.project import project_at
from parity.session.selection.settings import Settings, meshes
from pytest_parity.discovery import declares_cases


@pytest.fixture(autouse=True)
def _all_installed(monkeypatch):
    monkeypatch.setattr(axes, "installed_backends", lambda: axes.BACKENDS)


def case(name="dense", op="Dense", example=None, **options):
    label = name if example is None else f"{name}[units=13]"
    source = Source("function", "/cases/my dense.py", name, example)
    return Case("dense.py", name, label, op, source, Options(**options))


def test_a_run_is_the_product_of_its_lists():
    jobs = jobs_for([case(example=0)], Settings(mesh=meshes("2,4", []), optimizer=("sgd", "adam")))
    assert len(jobs) == 12
    assert jobs[0].id == "dense.py::dense[units=13]-jax-tensor-parallel-2-float32-sgd-auto"


def test_a_case_fixes_its_own_axes():
    fixed = case(backends=("torch",), meshes=(Mesh((3,)),))
    assert [(j.backend, j.world_size) for j in jobs_for([fixed], Settings())] == [("torch", 3)]
    assert jobs_for([fixed], Settings(backend=("jax",))) == []


def test_the_quick_profile_keeps_one_case_an_operation_and_flags_override_it():
    cases = [case("a"), case("b"), case("a", example=0), case("block", "MLP", thorough=True)]

    def run(**flags):
        jobs = catalogue_jobs(cases, Settings(backend=("jax",), **flags))
        return [(j.case.label, j.world_size, j.optimizer, j.checkpoint) for j in jobs]

    assert run() == [("a", 2, "sgd", False), ("block", 2, "sgd", True), ("block", 4, "adam", True)]
    assert {size for _, size, _, _ in run(mesh=(Mesh((8,)),))} == {8}
    assert len(run(profile="full")) == 4 * 9


def test_k_is_pytests_expression_over_id_and_op():
    jobs = jobs_for([case(example=0), case("other", "Conv2D")], Settings())
    assert [job.backend for job in matching(jobs, "conv2d and not (jax or torch)")] == [
        "tensorflow"
    ]
    assert len(matching(jobs, "dense[units=13]")) == 3
    with pytest.raises(UsageError, match="neither an expression"):
        matching(jobs, "and and")


def test_the_command_that_reruns_a_job_is_quoted():
    words = shlex.split(Job(case(example=0), "torch", seed=7, atol=0.5).command())
    assert words[2:5] == ["/cases/my dense.py:dense", "--case", "dense[units=13]"]
    assert words[-4:] == ["--seed", "7", "--atol", "0.5"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"backend": ("pytorch",)}, "did you mean 'torch'"),
        ({"dtype": ("bfloat16",)}, "did you mean 'mixed_bfloat16'"),
        ({"engine": ("tensor_parallel",)}, "did you mean 'tensor-parallel'"),
        ({"steps": 0}, "steps"),
        ({"atol": float("nan")}, "atol"),
    ],
)
def test_a_bad_value_is_named(flags, words):
    with pytest.raises(UsageError, match=words):
        Settings(**flags)


def test_a_backend_that_is_not_installed_names_its_extra(monkeypatch):
    monkeypatch.setattr(axes, "installed_backends", lambda: ("jax",))
    with pytest.raises(UsageError, match=r"keras-parity\[torch\]"):
        Settings(backend=("torch",))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"examples": [{"unit": 3}]}, "unit"),
        ({"backnd": "jax"}, "neither an option"),
        ({"ignore": {"bias": ""}}, "reason"),
    ],
)
def test_a_slip_in_the_decorator_is_an_error(options, words):
    with pytest.raises(UsageError, match=words):
        parity.case(**options)(lambda units=1: None)


@pytest.mark.parametrize(
    ("statuses", "plain", "strict"),
    [
        (["pass", "known-failure"], 0, 0),
        (["pass", "skip"], 0, 1),
        (["pass", "timeout"], 1, 1),
        (["inconclusive"], 2, 1),
        ([], 2, 2),
    ],
)
def test_exit_statuses(statuses, plain, strict):
    results = Results(results=[Job(case(), "jax").result(each) for each in statuses])
    assert (exit_status(results), exit_status(results, strict=True)) == (plain, strict)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import parity\n@parity.case\ndef a(): ...", True),
        ("from parity import case as c\n@c(op='x')\ndef a(): ...", True),
        ("import parity\n@parity.case\ndef a(:", True),
        ("import parity\ndef test_a():\n    parity.case(print)", False),
        ("text = '@parity.case'", False),
    ],
)
def test_case_files_are_recognised_without_being_run(tmp_path, source, expected):
    (path := tmp_path / "a.py").write_text(source)
    assert declares_cases(path) is expected


KNOWN = """version = 1
[[failure]]
case = "dense[*]"
backend = "jax"
check = "update"
reason = "Someone else’s fault"
"""  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_known_failure_excuses_that_failure_and_nothing_else(tmp_path, encoding):
    (path := tmp_path / "known é.toml").write_text(KNOWN, encoding, newline="\r\n")
    known = known_failures.read_known_failures(path)

    def status(backend, check):
        job = Job(case(example=0), backend)
        where = check and Divergence(check=check, tensor="w", step=1)
        result = job.result("fail" if check else "pass", first_divergence=where)
        return known_failures.applied(known, job.case, result).status

    assert status("jax", "update") == "known-failure"
    assert [status("jax", "gradient"), status("jax", None), status("torch", "update")] == [
        "fail"
    ] * 3
    assert status("torch", None) == "pass"
    assert not known_failures.stale(known, [case(example=0)], [])
    assert "matches no case" in known_failures.stale(known, [case()], [])[0]


def test_each_case_in_an_entrys_list_has_to_match(tmp_path):
    entry = f'[[failure]]\ncase = ["{case().name}", "gone"]\ncheck = "error"\nreason = "theirs"'
    (path := tmp_path / "known.toml").write_text(entry)
    known = known_failures.read_known_failures(path)
    result = known_failures.applied(known, case(), Job(case(), "jax").result("error"))
    assert result.status == "known-failure"
    (problem,) = known_failures.stale(known, [case()], [])
    assert "'gone' matches no case" in problem


def test_layouts_read_alike_from_json_and_toml(tmp_path):
    layout = {".*up/kernel": [None, "model"]}
    (tmp_path / "a.json").write_text(json.dumps(layout), "utf-8-sig")
    (tmp_path / "a.toml").write_text('".*up/kernel" = ["", "model"]')
    assert read_layout(tmp_path / "a.json") == read_layout(tmp_path / "a.toml") == layout


def test_data_reads_alike_from_each_format(tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(tmp_path / "a.npy", x.astype(">f4"))
    np.savez_compressed(tmp_path / "a.npz", x=x)
    safetensors.numpy.save_file({"x": x}, tmp_path / "a.safetensors")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_data(path)["x"], x, strict=True)


def test_data_that_would_run_code_is_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(UsageError, match="Python objects"):
        read_data(path)


@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04 cut short", b"\x93NUMPY\xff", b"[1]"])
@pytest.mark.parametrize(
    ("read", "name"),
    [
        *((read_data, f"a.{kind}") for kind in ("npz", "npy", "safetensors", "csv")),
        *((read_layout, f"a.{kind}") for kind in ("json", "toml")),
        (known_failures.read_known_failures, "a.toml"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, read, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=rf"^\S*{name}: [^\n]+$"):
        read(tmp_path / name)


def test_a_projects_targets_are_relative_to_its_file(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.parity]\ntargets = ["checks", "hf://a/b"]')
    assert project_at(tmp_path / "below").targets == (str(tmp_path / "checks"), "hf://a/b")


@pytest.mark.parametrize("cause", ["Bad dtype.", ""])
def test_an_errors_summary_has_keras_cause_and_says_if_the_reference_raised(cause):
    layer = "Exception encountered when calling Dense.call()."
    with pytest.raises(TypeError) as raised, in_reference():
        raise TypeError(f"{layer}\n\n\x1b[1m{cause}\x1b[0m\n\nArguments received by Dense.call():")
    expected = f"TypeError: {layer} {cause} This was raised by the reference, with no sharding."
    assert summary_of(raised.value) == " ".join(expected.split())


def test_meshes_stand_in_ids_and_commands_beside_world_sizes():
    settings = Settings(backend=("torch",), mesh=meshes("4", [" data = 2, model=2", "model=2,"]))
    jobs = jobs_for([case()], settings)
    assert [job.id.split("-")[-4] for job in jobs] == ["4", "data=2,model=2", "model=2"]
    assert "--mesh data=2,model=2 " in jobs[1].command()
    assert [(each.world_size, each.mesh) for each in (job.result("pass") for job in jobs[:2])] == [
        (4, {"world": 4}),
        (4, {"data": 2, "model": 2}),
    ]


@pytest.mark.parametrize(
    ("sizes", "named", "cause"),
    [
        ("64", [], "from 1 to 8"),
        (None, ["data=4,model=4"], "16 ranks"),
        (None, ["data=2,data=2"], "twice"),
        (None, ["2x2"], "not a mesh"),
        (None, [""], "not a mesh"),
        (None, ["data=0"], "from 1 to 8"),
        (None, ["a-b=2"], "is named as"),
    ],
)
def test_a_bad_mesh_is_refused_with_its_cause(sizes, named, cause):
    with pytest.raises(UsageError, match=cause):
        meshes(sizes, named)
