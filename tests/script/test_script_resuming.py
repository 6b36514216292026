"""`--then`. The selftest has the weights, moments, schedule and place in the data that are lost."""

from pathlib import Path

import pytest

from parity.core.errors import UsageError
from parity.subjects.script.files.choosing import Files
from parity.subjects.script.job import run_script
from parity.subjects.script.request import Script

pytestmark = pytest.mark.needs("torch")
FILE = "{here}/resumable.py"


def earlier_checkpoint():
    Path("out").mkdir(exist_ok=True)
    own = {Path("out", name): name for name in ("state.pt", "latest", "stale")}
    for path, text in own.items():
        path.write_text(text)
    return own


@pytest.fixture
def resumed(judge):
    def resumed(form, ranks=(1, 1, 1)):
        Path("form.txt").write_text(form)
        a, b, c = ("{python}" if n == 1 else f"{{torchrun}} --nproc-per-node {n}" for n in ranks)
        own = earlier_checkpoint()
        result = judge(f"{a} {FILE}", f"{b} {FILE} first", then=f"{c} {FILE} second")
        assert {path: path.read_text() for path in Path("out").iterdir()} == own
        return result

    return resumed


def test_a_run_that_goes_on_past_its_checkpoint_is_resumed_from_there(resumed):
    result = resumed("goes-on scaler idle-table")
    assert result.status == "pass", result
    assert result.notes[0].startswith("The second command takes up after step 3")
    assert result.compared["checkpoint"] == (24, 24)
    assert "bit for bit the same" in result.message
    assert not any("random stream" in each for each in result.notes)
    assert "--then" in result.reproduce


def test_a_random_stream_that_restarts_is_a_remark(resumed):
    result = resumed("no-stream")
    assert result.status == "pass", result
    assert any("The random stream restarts" in each for each in result.notes)


@pytest.mark.parametrize(
    ("form", "tensor"),
    [
        ("one-weight!", "3.bias"),
        ("no-moments!", "0.weight:step"),
        pytest.param("goes-on no-buffer!", "seen", marks=pytest.mark.slow),
        ("no-schedule!", "the StepLR"),
        ("scaler no-scaler!", "the loss scaler's scale"),
    ],
)
def test_what_is_lost_is_named(resumed, form, tensor):
    result = resumed(form)
    assert result.message.startswith(f"checkpoint fails at {tensor}, on resuming"), result


def test_the_steps_before_the_checkpoint_are_judged_too(resumed):
    assert resumed("early!").message.startswith("Before the checkpoint: loss fails")


def test_a_candidate_that_ends_badly_is_a_crash(resumed):
    result = resumed("crash!")
    assert (result.status, "it ends badly" in result.message) == ("crash", True), result


@pytest.mark.parametrize(
    ("form", "ranks", "check"),
    [
        ("", (1, 2, 4), None),
        pytest.param("no-moments!", (1, 2, 4), "checkpoint", marks=pytest.mark.slow),
        pytest.param("", (2, 2, 2), None, marks=pytest.mark.slow),
    ],
)
def test_a_distributed_checkpoint_is_resumed_on_other_ranks(resumed, form, ranks, check):
    result = resumed(form, ranks)
    assert (result.status, result.world_size) == ("fail" if check else "pass", ranks[2]), result
    assert result.checks["checkpoint"] == result.status


def test_in_a_clone_too_it_sees_the_candidates_files(tmp_path, monkeypatch, spelled):
    monkeypatch.chdir(tmp_path)
    Path("form.txt").write_text("")
    own = earlier_checkpoint()
    command = spelled(f"{{python}} {FILE}")
    script = Script(command, f"{command} first", then=f"{command} second", files=Files("clone"))
    assert (result := run_script(script)).status == "pass", result
    assert {path: path.read_text() for path in Path("out").iterdir()} == own


def test_a_recording_cannot_be_resumed(tmp_path):
    with pytest.raises(UsageError, match="--then takes a command"):
        run_script(Script("python a.py", tmp_path, then="python b.py"))
