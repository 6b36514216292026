"""How engines are named and found. Nothing here needs a framework."""

import subprocess
import sys

import pytest

from parity import Engine, UsageError
from parity.core.errors import Skip
from parity.core.jobs import Case, Job, Source
from parity.core.mesh import Mesh
from parity.session.selection.expand import jobs_for
from parity.session.selection.settings import Settings
from parity.subjects.keras.registry import engine_named, engine_names

MINE = (
    "import parity\nENGINE = parity.Engine.wrapping('mine', lambda model, size: model)\nSIZE = 2\n"
)
CASE = Case("a.py", "a", "a", "a", Source("function", "a.py", "a"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_engine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_engine", None)


@pytest.mark.parametrize(
    "form", ["my_engine.py:ENGINE", "my_engine:ENGINE", "{}/my_engine.py:ENGINE"]
)
def test_an_id_shows_the_engines_own_name_and_the_command_finds_it_again(folder, form):
    [job, *_] = jobs_for([CASE], Settings(engine=(form.format(folder),)))
    result = job.result("pass")
    assert result.engine == "mine"
    assert result.id == f"a.py::a-{job.backend}-mine-2-float32-sgd-auto"
    assert f"--engine {form.removeprefix('{}/')} " in result.reproduce


def test_an_edited_file_is_read_again(folder):
    assert engine_named("my_engine.py:ENGINE").name == "mine"
    (folder / "my_engine.py").write_text(MINE.replace("mine", "ours"))
    assert engine_named("my_engine.py:ENGINE").name == "ours"


def test_an_entry_point_names_an_engine_and_no_framework_is_imported(folder):
    (info := folder / "my_engine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-engine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[parity.engines]\nmine = my_engine:ENGINE\n")
    script = (
        "import sys; from parity.subjects.keras.registry import engine_named, engine_names\n"
        "print(*[engine_named(name).name for name in engine_names()])\n"
        "assert not {'keras', 'jax', 'torch', 'tensorflow'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == [*engine_names(), "mine"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mirored", "did you mean 'mirrored'"),
        ("my_engine.py", "my_engine.py:NAME"),
        ("absent.py:ENGINE", "no such file"),
        ("absent:ENGINE", "No module named 'absent'"),
        ("my_engine.py:OTHER", "OTHER"),
        ("my_engine.py:SIZE", "not a parity.Engine"),
        ("broken.py:ENGINE", "ZeroDivisionError"),
        ("impostor.py:ENGINE", "as a built-in one is"),
    ],
)
def test_a_bad_engine_is_a_usage_error_that_names_the_cause(folder, text, cause):
    (folder / "broken.py").write_text("1 / 0")
    (folder / "impostor.py").write_text(MINE.replace("mine", "jit"))
    with pytest.raises(UsageError, match=cause):
        Settings(engine=(text,))


def test_an_engine_checks_its_own_fields():
    assert Engine.wrapping("a", print, backends="jax").backends == ("jax",)
    with pytest.raises(UsageError, match="did you mean 'torch'"):
        Engine.wrapping("a", print, backends=["pytorch"])
    with pytest.raises(UsageError, match="name"):
        Engine.wrapping("a/b", print)


@pytest.mark.parametrize(
    ("engine", "backends"),
    [
        ("keras-model-parallel", ["jax", "torch"]),
        ("keras-data-parallel", ["jax", "torch"]),
        ("mirrored", ["tensorflow"]),
        ("cross-backend", ["jax", "tensorflow"]),
    ],
)
def test_where_an_engine_applies(engine, backends):
    applies = engine_named(engine).applies
    assert [each for each in ("jax", "tensorflow", "torch") if applies(each, "torch")] == backends


@pytest.mark.parametrize(
    ("engine", "axes", "reason"),
    [
        ("keras-data-parallel", {"data": 2, "model": 2}, "one data axis"),
        ("keras-data-parallel", {"model": 2}, "one data axis"),
        ("keras-model-parallel", {"data": 2, "batch": 2}, "has both"),
    ],
)
def test_a_mesh_that_an_engine_cannot_take_is_refused(engine, axes, reason):
    with pytest.raises(Skip, match=reason):
        engine_named(engine).settle(Job(CASE, "jax", engine, mesh=Mesh.named(axes)))
