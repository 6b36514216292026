"""Being watched changes nothing in a script but its dropout."""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from parity.subjects.script.request import Script
from parity.subjects.script.running.runs import Runs

pytestmark = pytest.mark.needs("torch")

COMMAND = "{python} {here}/watched.py"
HABITS = [
    "",
    "bias",
    "encoder checkpoint",
    "other-dropouts batch-norm",
    "lstm clip",
    "nested",
    "scripted",
    "traced",
    "exported",
    "bfloat16 fused scaler",
    "sharded-scaler",
    "compiled encoder bfloat16",
    "compiled-step clip",
]
UNWATCHED = """
import pickle, sys, watched
found = {form: {k: v.numpy() for k, v in watched.main(form, 2).items()} for form in sys.argv[2:]}
pickle.dump(found, open(sys.argv[1], "wb"))
"""


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    path = tmp_path_factory.mktemp("unwatched") / "weights"
    words = [sys.executable, "-B", "-c", UNWATCHED, path, *HABITS, "noise"]
    env = {"OMP_NUM_THREADS": "1", **os.environ}  # as a watched run gets
    subprocess.run(words, cwd=Path(__file__).parent, env=env, check=True)
    return pickle.loads(path.read_bytes())


@pytest.fixture
def watched(shared, spelled, monkeypatch):
    """The weights and buffers after two steps, and whether dropout was seen."""
    commands, folder = shared
    monkeypatch.chdir(folder)

    def watched(form):
        Path("form.txt").write_text(form)
        script = Script(spelled(COMMAND), "")
        with contextlib.closing(Runs(script, commands, lambda text: None)) as runs:
            run = runs.survey(2)
            found = {v.names[0][1]: run.get("value", 3, v.id) for v in run.variables.values()}
            return found, run.steps[1].dropout

    return watched


@pytest.fixture
def verdict(judge):
    def verdict(form):
        Path("form.txt").write_text(form)
        return judge(COMMAND, f"{COMMAND} candidate")

    return verdict


def assert_same_bits(found, wanted):
    assert found.keys() == wanted.keys()
    for name, each in wanted.items():
        np.testing.assert_array_equal(found[name], each, name, strict=True)


@pytest.mark.parametrize("form", [*HABITS, "noise"])
def test_a_watched_run_ends_with_the_weights_of_an_unwatched_one(watched, unwatched, form):
    found, saw_dropout = watched(form)
    assert_same_bits(found, unwatched[form])
    assert not saw_dropout


@pytest.mark.parametrize("form", [*HABITS, "noise"])
def test_with_dropout_it_ends_as_if_the_rate_were_0(watched, unwatched, form):
    found, saw_dropout = watched(f"{form} dropout")
    assert found.keys() == unwatched[form].keys()
    for name, each in unwatched[form].items():  # TorchScript no longer fuses, and so rounds anew
        np.testing.assert_allclose(found[name], each, 0, 1e-7 * (form == "scripted"), err_msg=name)
    assert saw_dropout


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("bias! dropout", "float32"),
        ("compiled bfloat16", "mixed_bfloat16"),
        ("compiled-step!", "float32"),
        pytest.param("compiled-step! long-steps", "float32", marks=pytest.mark.slow),
        pytest.param("compiled-step long-steps", "float32", marks=pytest.mark.slow),
        pytest.param("compiled-optimizer! long-steps", "float32", marks=pytest.mark.slow),
        ("compiled-step clip dropout", "float32"),
        ("compiled-step! scaler", "float32"),
        ("scaler sharded-scaler!", "float32"),
    ],
)
def test_right_code_passes(verdict, form, dtype):
    result = verdict(form)
    assert (result.status, result.dtype) == ("pass", dtype), result.message
    assert {result.checks[each] for each in ("loss", "gradient", "update")} == {"pass"}
    assert any("Dropout is off" in each for each in result.notes) == ("dropout" in form)


@pytest.mark.parametrize("form", ["compiled-step!", "compiled-step", "scaler sharded-scaler!"])
def test_a_fault_is_still_seen(verdict, form):
    result = verdict(f"{form} wrong!")
    assert (result.status, result.checks["gradient"]) == ("fail", "fail")


@pytest.mark.parametrize("form", ["compiled!", "compiled compiled-step!"])
def test_compilation_stays_on_where_the_sides_differ_in_it(verdict, form):
    result = verdict(f"{form} wrong-if-compiled!")
    assert (result.status, result.first_divergence.check) == ("fail", "precision"), result


@pytest.mark.slow
def test_a_fault_in_compiled_bfloat16_is_still_seen(verdict):
    result = verdict("compiled bfloat16 wrong!")
    assert (result.status, result.checks["gradient"]) == ("fail", "fail")


@pytest.mark.parametrize(
    "form", ["update-1.00002!", "slow-beta update-1.0001!", "compiled-step! update-1.00002!"]
)
def test_the_room_for_a_float32_bias_correction_hides_no_fault(verdict, form):
    result = verdict(f"long-steps {form}")
    assert (result.status, result.first_divergence.check) == ("fail", "update")


def test_what_a_compiled_step_hides_is_compared_without_the_compiler(verdict):
    result = verdict("compiled-step!")
    assert (result.checks["data"], result.checks["forward"]) == ("pass", "pass")
    assert result.compared["forward"][0] == result.compared["forward"][1] > 2


def test_compiled_code_without_dropout_stays_out_of_the_users_cache(tmp_path, spelled, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := tmp_path / "cache"))
    shown = "import os, pathlib; pathlib.Path(os.environ['TORCHINDUCTOR_CACHE_DIR'], 'x').touch()"
    (tmp_path / "train.py").write_text(shown)
    command = spelled("{python} train.py")
    words = [sys.executable, "-m", "parity", "script", "--reference", command]
    subprocess.run([*words, "--candidate", command], check=False)
    assert [each.relative_to(cache) for each in cache.rglob("x")] == [Path("parity/x")]
