"""The product as people use it: from an empty folder, from their own tests, from Python."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import parity

pytestmark = pytest.mark.needs("jax")
ROOT = Path(__file__).parents[1]

PAIRS = """
import numpy as np
from hypothesis import strategies as st
import parity

def shares(width, size):
    return [width // size] * size

@parity.case(op="Sum", backend="jax", width=st.integers(1, 500), rows=st.integers(1, 9),
             examples=[{"width": 13}])
def row_sums(width=12, rows=4):
    def candidate(t, world):  # drops the columns that are left over
        return {"sums": t["x"][:, : sum(shares(width, world.size))].sum(axis=1)}

    x = np.random.default_rng(0).uniform(1, 2, (rows, width)).astype("float32")
    return parity.Pair({"x": x}, lambda t: {"sums": t["x"].sum(axis=1)}, candidate)
"""


def command(folder, *words, module="parity", **options):
    words = [sys.executable, "-m", module, *map(str, words)]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, **options)


def statuses(folder):
    results = json.loads((folder / "reports" / "results.json").read_text())["results"]
    return {result["id"].partition("-jax")[0]: result["status"] for result in results}


def test_the_wheel_runs_the_catalogue_from_an_empty_folder(tmp_path):
    built = command(ROOT, "--wheel", "--no-isolation", "--outdir", tmp_path, module="build")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()
    env = {**os.environ, "PYTHONPATH": str(site)}
    run = command(empty, "run", "--backend", "jax", "-k", "::dense-jax and sgd", env=env)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "built-in catalogue" in run.stdout
    assert str(site / "parity" / "catalogue") in (empty / "reports" / "results.json").read_text()
    names = {"results.json", "index.html", "matrix-jax.csv", "summary.md", "junit.xml"}
    assert {each.name for each in (empty / "reports").iterdir()} == names


def test_pytest_finds_cases_with_no_conftest_and_a_failure_says_how_to_rerun_it(tmp_path):
    (tmp_path / "my sums.py").write_text(PAIRS, encoding="utf-8-sig", newline="\r\n")
    run = command(tmp_path, "-n", "1", module="pytest")
    assert "1 failed, 1 passed" in run.stdout, run.stdout
    failing = "my sums.py::row_sums[width=13]"
    assert statuses(tmp_path) == {"my sums.py::row_sums": "pass", failing: "fail"}

    line = next(
        each for each in run.stdout.splitlines() if "parity run" in each and "To see" not in each
    )
    rerun = command(tmp_path, *shlex.split(line[line.index("parity run") :])[1:])
    assert (rerun.returncode, statuses(tmp_path)) == (1, {failing: "fail"})


def test_progress_lines_give_the_status_that_known_failures_leave(tmp_path):
    (tmp_path / "sums.py").write_text(PAIRS)
    entry = '[[failure]]\ncase = "row_sums"\ncheck = "outputs"\nreason = "leftover columns"\n'
    (tmp_path / "known.toml").write_text(entry)
    run = command(tmp_path, "run", "sums.py", "-n", "1", "--known-failures", "known.toml")
    progress = [line.split()[1] for line in run.stdout.splitlines() if line.startswith("[")]
    assert progress == list(statuses(tmp_path).values()) == ["fail", "known-failure"]


def test_the_search_imports_no_framework_outside_its_workers():
    code = "import sys, parity.cli.searching; sys.exit('keras' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_search_shrinks_a_fault_of_uneven_widths_to_its_smallest_case(tmp_path):
    (tmp_path / "sums.py").write_text(PAIRS.replace("st.integers(1, 500)", "st.integers(12, 500)"))
    search = command(tmp_path, "search", "sums.py", "--backend", "jax", "--world-size", "2")
    assert search.returncode == 1, search.stdout + search.stderr
    (found,) = (tmp_path / "reports" / "found").iterdir()
    assert "_row_sums(width=13, rows=1)" in found.read_text()

    found.write_text(edited := found.read_text() + "# Still to be mended\n")
    command(tmp_path, "search", "sums.py", "--backend", "jax", "--world-size", "2")
    assert (found.read_text(), len(list(found.parent.iterdir()))) == (edited, 2)

    (tmp_path / "sums.py").unlink()
    assert command(tmp_path, "run", found).returncode == 1
    assert list(statuses(tmp_path).values()) == ["fail"]


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_a_small_seeded_search_finds_nothing_wrong_with_our_engine(tmp_path):
    flags = ["--backend", "torch", "--world-size", "2", "--examples", "10", "--seconds", "600"]
    search = command(tmp_path, "search", ROOT / "cases" / "compositions.py", *flags)
    assert search.returncode == 0, search.stdout + search.stderr
    assert len(statuses(tmp_path)) >= 5


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("gone.py", None, "no such file"),
        ("cut.keras", "PK\x03\x04", "cut short"),
        ("notes.txt", "text", "a target is"),
        ("broken.py", "import parity\n\nimport not_there\n", "line 3: it does not import"),
    ],
)
def test_a_bad_target_gets_one_line_and_status_2(tmp_path, name, content, words):
    if content:
        (tmp_path / name).write_text(content)
    run = command(tmp_path, "run", name)
    (line,) = run.stderr.splitlines()
    assert run.returncode == 2
    assert name in line
    assert words in line
    assert not (tmp_path / "reports").exists()


@pytest.mark.on_backends("jax")
def test_a_saved_model_runs_on_the_users_data_and_can_be_planned(tmp_path):
    import keras

    ids, mask = keras.Input((6,), dtype="int32", name="ids"), keras.Input((6, 1), name="scale")
    model = keras.Model([ids, mask], keras.layers.Embedding(40, 8, name="table")(ids) * mask)
    model.save(tmp_path / "modèle 1.keras")
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "batch.npz", ids=rng.integers(40, size=(3, 6)), scale=rng.random((3, 6, 1)))

    run = command(tmp_path, "run", "modèle 1.keras", "--backend", "jax", "--data", "batch.npz")
    assert run.returncode == 0, run.stdout + run.stderr
    (result,) = json.loads((tmp_path / "reports" / "results.json").read_text())["results"]
    shapes = {row["name"]: row["shape"] for row in result["tensors"]}
    assert (shapes["output"], shapes["input:scale"]) == ([3, 6, 8], [3, 6, 1])
    assert "input:ids" not in shapes
    assert "table/embeddings" in command(tmp_path, "plan", "modèle 1.keras").stdout


@pytest.mark.on_backends("jax")
def test_check_takes_a_live_model_with_a_custom_layer_and_leaves_it_alone():
    import threading

    import keras

    class Doubled(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), Doubled()])
    before = model.get_weights()
    result = parity.assert_parity(model, steps=1)
    assert (result.backend, result.split_fraction) == ("jax", 1)
    assert "pass" in str(result)
    assert "<table" in result._repr_html_()
    assert all(map(np.array_equal, before, model.get_weights()))
    assert not model.compiled

    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        parity.assert_parity(lambda: 1 / 0)
    with pytest.raises(parity.UsageError, match="pass a function"):
        parity.check(parity.KerasModel(model, x=threading.Lock()))
