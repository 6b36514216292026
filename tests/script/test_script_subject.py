"""`parity.Script` in a case file, under pytest and in `check`."""

import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree

import psutil
import pytest

import parity
from parity.session.executor import Executor
from parity.session.selection.expand import jobs_for
from parity.session.selection.settings import Settings
from parity.session.selection.targets import cases_of
from parity.subjects.script import request

PYTHON = shlex.quote(sys.executable)
SECRET = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iLxu"
TRAIN = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1]))
for x in torch.randn(4, 5, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""
MATRIX = f"""
import parity

def train(rate):
    return {PYTHON!r} + f" train.py {{rate}}"

@parity.case(op="Training", examples=[{{"rate": "0.2"}}, {{"rate": "0.3"}}])
def launch(rate="0.10"):
    return parity.Script(train(0.1), "HF_TOKEN={SECRET} " + train(rate), steps=1)
"""
# Commands that end at once make a job that needs no framework.
ENDING = f"""
import parity

@parity.case(examples=[{{"command": "HF_TOKEN={SECRET} false"}}])
def first(command="false"):
    return parity.Script(command, "true")

@parity.case
def second():
    return parity.Script("exit 3", "true")
"""


def run(folder, *words):
    words = [sys.executable, "-m", *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


def results_in(folder):
    return {
        each["id"]: each for each in json.loads((folder / "results.json").read_text())["results"]
    }


def shows_the_secret(done, folder):
    texts = [done.stdout, done.stderr, *(each.read_text() for each in folder.iterdir())]
    return any(SECRET[3:15] in each for each in texts)


def jobs_of(file, text, **settings):
    file.write_text(text)
    executor = Executor()
    try:
        return jobs_for(cases_of([str(file)], executor, None), Settings(**settings))
    finally:
        executor.close()


@pytest.mark.needs("torch", "xdist")
def test_a_matrix_of_commands_runs_once_under_xdist_with_its_known_failure(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "test_launches.py").write_text(MATRIX)
    known = '[[failure]]\ncase = "launch[rate=0.2]"\ncheck = "update"\nreason = "Too fast."\n'
    (tmp_path / "known.toml").write_text(known)
    flags = ["--parity-world-size=2,4", "--parity-known-failures=known.toml"]
    done = run(tmp_path, "pytest", "-n", "2", "-k", "not 0.3", *flags)
    assert "1 passed, 1 xfailed" in done.stdout, done.stdout + done.stderr
    found = results_in(reports := tmp_path / "reports")
    assert {name: each["status"] for name, each in found.items()} == {
        "test_launches.py::launch-script": "pass",
        "test_launches.py::launch[rate=0.2]-script": "known-failure",
    }
    right = found["test_launches.py::launch-script"]
    assert (right["op"], right["backend"], right["steps"]) == ("Training", "torch", 1)
    assert right["reproduce"].startswith("parity script --reference")
    assert "$HF_TOKEN" in right["reproduce"]
    assert not shows_the_secret(done, reports)
    assert json.loads((reports / "results.json").read_text())["left_out"] == [
        "test_launches.py::launch[rate=0.3]-script"
    ]
    assert len(list(xml.etree.ElementTree.parse(reports / "junit.xml").iter("testcase"))) == 2


def test_a_credential_stays_out_of_the_cases_name_and_no_verdict_is_resumed(tmp_path):
    (tmp_path / "launches.py").write_text(ENDING)
    done = run(
        tmp_path, "parity", "run", "launches.py", "--case", "first[command=HF_TOKEN=*** false]"
    )
    assert done.returncode == 1, done.stdout + done.stderr
    (result,) = results_in(tmp_path / "reports").values()
    assert (result["status"], result["fingerprint"]) == ("crash", "")
    assert not shows_the_secret(done, tmp_path / "reports")


@pytest.mark.parametrize(
    "runner",
    [("parity", "run"), pytest.param(("pytest", "-n2"), marks=pytest.mark.slow)],
)
def test_what_a_filter_left_out_has_not_vanished_and_what_was_deleted_has(tmp_path, runner):
    (file := tmp_path / "test_launches.py").write_text(ENDING)
    run(tmp_path, *runner, file.name)
    (tmp_path / "reports").rename(tmp_path / "baseline")
    for text, status, said in [
        (ENDING, 0, "nothing changed. The run left out 2 of its jobs."),
        (ENDING.replace("def first", "def third"), 1, "2 vanished"),
    ]:
        file.write_text(text)
        run(tmp_path, *runner, file.name, "-k", "second")
        done = run(tmp_path, "parity", "report", "reports", "--baseline", "baseline")
        assert (done.returncode, said in " ".join(done.stdout.split())) == (status, True), (
            done.stdout
        )


def test_a_script_is_known_through_helpers_and_is_one_job_whatever_the_axes(tmp_path):
    helper = "from parity import Script as S\ndef make(): return S('a', 'b')\nALL = {1: make()}"
    (tmp_path / "_launch.py").write_text(helper)
    text = """
import parity, _launch

@parity.case
def by_a_helper():
    return _launch.make()

@parity.case
def from_a_table():
    return _launch.ALL[1]

@parity.case(engine="script")
def declared():
    return getattr(_launch, "make")()
"""
    jobs = jobs_of(
        tmp_path / "a.py", text, engine=("jit", "tensor-parallel"), optimizer=("sgd", "adam")
    )
    names = ("by_a_helper", "from_a_table", "declared")
    assert [each.id for each in jobs] == [f"a.py::{name}-script" for name in names]


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_scripts_and_models_share_a_file(tmp_path):
    text = """
import parity

@parity.case
def script():
    return parity.Script("a", "b")

@parity.case(engine="pair")
def model():
    raise SystemExit("a model is not built until its job runs")

@parity.case
def hidden():
    return getattr(parity, "Script")("a", "b")
"""
    (tmp_path / "a.py").write_text(text)
    run(tmp_path, "parity", "run", "a.py", "--backend", "torch", "-k", "hidden", "-n", "1")
    saved = json.loads((tmp_path / "reports" / "results.json").read_text())
    assert saved["left_out"] == [
        "a.py::model-torch-pair-2-float32-none-auto",
        "a.py::script-script",
    ]
    assert '@parity.case(engine="script")' in saved["results"][0]["message"]


def test_an_axis_on_a_scripts_case_is_refused(tmp_path):
    text = "import parity\n@parity.case(world_size=4)\ndef a(): return parity.Script('a', 'b')"
    with pytest.raises(parity.UsageError, match="takes no world_size"):
        jobs_of(tmp_path / "a.py", text)
    with pytest.raises(parity.UsageError, match="takes no world_size"):
        parity.check(parity.Script("a", "b"), world_size=4)


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (("a", ["torchrun", SECRET]), {}, "one string for the shell, not a list$"),
        ((" ", "b"), {}, "the reference is empty"),
        ((None, "."), {}, "needs a reference"),
        (("a", "b"), {"step": 2}, "did you mean 'steps'"),
        (("a", "b"), {"steps": 0}, "from 1 to 1000"),
        (("a", "b"), {"timeout": float("nan")}, "finite number"),
        (("a", "b"), {"device": "gpu"}, "unknown device"),
        (("a", "b"), {"same_data": "no"}, "True or False"),
        (("a", "b"), {"mesh": 4}, "a mesh gives"),
        (("a", "b"), {"layout": {"up": "model"}}, "needs a list of axes"),
        (("a", "b"), {"layout": "missing.json"}, "missing.json"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, said):
    with pytest.raises(parity.UsageError, match=said):
        parity.Script(*arguments, **options)


def test_the_options_are_those_of_the_command_line():
    options = {
        "mesh": {"data": 2},
        "dtype": "mixed_bfloat16",
        "files": "clone",
        "writable": "cache",
    }
    script = parity.Script(None, "torchrun --nproc-per-node 2 train.py", **options)
    assert script.request.reference == "torchrun --nproc-per-node 1 train.py"
    assert script.request.command() == (
        "parity script --mesh data=2 --dtype bfloat16 --files clone --writable cache "
        "-- 'torchrun --nproc-per-node 2 train.py'"
    )


def test_a_new_field_of_the_request_is_an_option(monkeypatch):
    fields = [("colour", str, "")]
    wider = dataclasses.make_dataclass("Script", fields, bases=(request.Script,), frozen=True)
    monkeypatch.setattr(request, "Script", wider)
    assert parity.Script("a", "b", colour="red").request.colour == "red"


def test_check_gives_the_commands_the_callers_surroundings_and_loads_no_framework(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    frameworks = "$(grep -cE 'libtorch|jaxlib|tensorflow' /proc/$PPID/maps)"
    command = (
        f'echo "[$CUDA_VISIBLE_DEVICES,$KERAS_BACKEND,$PARITY_WORKER_LOGS,{frameworks}]"; false'
    )
    result = parity.check(lambda: parity.Script(command, "true", seed=5), seed=3, steps=7)
    assert (result.status, result.seed, result.steps) == ("crash", 5, 7)
    assert "[7,,,0]" in result.details


def test_a_command_that_is_no_program_is_refused_without_its_credential(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(parity.UsageError, match=r"no-such-program --password \*\*\*"):
        parity.check(parity.Script("no-such-program --password hunter2hunter2", "b"))


def test_the_timeout_is_for_each_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        parity.check(parity.Script("sleep 3; false", "b", timeout=60), timeout=2).status == "crash"
    )
    assert parity.check(parity.Script("sleep 60", "b"), timeout=2).status == "timeout"


def test_an_interrupted_run_leaves_no_process(tmp_path):
    text = "import parity\n@parity.case\ndef a(): return parity.Script('sleep 987', 'b')"
    (tmp_path / "a.py").write_text(text)
    words = [sys.executable, "-m", "parity", "run", "a.py"]
    listens = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.DEVNULL, **listens) as process:
        deadline, started = time.monotonic() + 60, []
        while time.monotonic() < deadline and not any(map(is_asleep, started)):
            time.sleep(0.1)
            started = psutil.Process(process.pid).children(recursive=True)
        assert any(map(is_asleep, started))
        os.kill(process.pid, signal.SIGINT)
        assert process.wait(120) == 130
    while time.monotonic() < deadline and any(map(is_asleep, started)):
        time.sleep(0.1)
    assert not any(map(is_asleep, started))


def is_asleep(process):
    try:
        return process.cmdline() == ["sleep", "987"]
    except psutil.Error:
        return False
