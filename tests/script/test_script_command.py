"""`parity script` as a user runs it, and the files that it reads and writes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from parity.cli import cli
from parity.core.errors import UsageError
from parity.subjects.script.job import run_script
from parity.subjects.script.lines import Tensor
from parity.subjects.script.recording import Writer, open_recording
from parity.subjects.script.request import Script

HANGS = """
import os, pathlib, subprocess, sys, time
orphan = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print("last words")
pathlib.Path("kept/draft").write_text(f"{os.getpid()} {orphan.pid}")
os.rename("kept/draft", "kept/pids")
time.sleep(600)
"""  # noqa: E501


def start(folder, *words):
    (folder / "kept").mkdir()
    command = [sys.executable, "-m", "parity", "script", "--writable", "kept", *words]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, preexec_fn=heed)


def still_running(folder):
    found = [
        psutil.Process(p)
        for p in map(int, (folder / "kept/pids").read_text().split())
        if psutil.pid_exists(p)
    ]
    return [each for each in found if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "give both"),
        (["--reference", "python", "train.py", "--candidate", "x"], "in quotes"),
        (["--reference", "no-such-program", "--candidate", "x"], "can't run"),
        (["--reference", "a", "--candidate", "."], "not from --record"),
        (["--reference", "a", "--candidate", "b", "--layout", "none.json"], "no such file"),
        (["--reference", "a", "--candidate", "b", "--steps", "0"], "--steps"),
        (["--", "torchrun", "--nnodes", "2", "a.py"], "torchrun --nproc_per_node 2 --nnodes 1 a"),
        (["--", "mpirun -n 1 python a.py : -n 1 python b.py"], "give --reference"),
        (["--record", "folder"], "one command"),
    ],
)
def test_bad_usage_is_told_in_one_line(words, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(cli, ["script", *words])
    assert done.exit_code == 2
    assert said in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_a_timeout_shows_the_output_and_leaves_no_process(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    command = f"{sys.executable} hangs.py"
    process = start(tmp_path, "--reference", command, "--candidate", command, "--timeout", "5")
    assert "last words" in process.communicate()[0]
    (result,) = json.loads((tmp_path / "reports/results.json").read_text())["results"]
    assert (process.returncode, result["status"]) == (1, "timeout")
    assert still_running(tmp_path) == []


def test_ctrl_c_leaves_no_process(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    process = start(tmp_path, "--reference", f"{sys.executable} hangs.py", "--candidate", "true")
    while not (tmp_path / "kept/pids").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    assert still_running(tmp_path) == []


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    command = f"PYTHONPATH=. {sys.executable} -c 'import os; print(os.environ[\"PYTHONPATH\"])'"
    process = start(tmp_path, "--reference", command, "--candidate", "true")
    output = process.communicate()[0]
    assert process.returncode == 1
    assert "no optimizer step" in output
    assert "their own" in output
    assert f"site{os.pathsep}." in output


def test_a_failed_recording_does_not_leave_the_one_before(tmp_path):
    Writer(tmp_path, 0, 1, "torch").close()
    done = CliRunner().invoke(cli, ["script", "--record", str(tmp_path), "--", "false"])
    assert (done.exit_code, done.stderr) == (1, "parity: the command exited with status 1\n")
    assert list(tmp_path.iterdir()) == []


def test_a_recording_replaces_no_file_of_the_users(tmp_path):
    (tmp_path / "rank0.bin").write_text("a checkpoint")
    done = CliRunner().invoke(cli, ["script", "--record", str(tmp_path), "--", "true"])
    assert (done.exit_code, "rank0.bin is not from --record" in done.stderr) == (2, True)
    assert (tmp_path / "rank0.bin").read_text() == "a checkpoint"


@pytest.mark.parametrize(("number", "said"), [(9, "killed by SIGKILL"), (40, "with status")])
def test_a_signal_is_named_where_there_are_no_real_time_signals(
    number, said, tmp_path, monkeypatch
):
    monkeypatch.delattr(signal, "SIGRTMIN")  # as on macOS
    monkeypatch.chdir(tmp_path)
    result = run_script(Script(f"kill -{number} $$", "true"))
    assert (result.status, said in result.message) == ("crash", True), result


def test_a_recording_must_be_whole_and_of_this_version(tmp_path):
    for rank in range(2):
        writer = Writer(tmp_path, rank, 2, "torch")
        writer.add_array(Tensor(kind="value", step=1), np.arange(6.0).reshape(2, 3))
        if not rank:
            writer.close()
    with pytest.raises(UsageError, match="rank 1 did not finish"):
        open_recording(tmp_path)
    writer.close()
    first, second = open_recording(tmp_path)
    assert first.get("value", 1, 0).tolist() == [[0, 1, 2], [3, 4, 5]]
    (tmp_path / "rank1.bin").write_bytes(b"")
    with pytest.raises(UsageError, match="cut short"):
        second.get("value", 1, 0)
    index = tmp_path / "rank1.jsonl"
    index.write_text(index.read_text().replace('"format":2', '"format":3'))
    with pytest.raises(UsageError, match="format version is 3"):
        open_recording(tmp_path)
    index.unlink()
    with pytest.raises(UsageError, match="though 2 ranks ran"):
        open_recording(tmp_path)


@pytest.mark.needs("torch")
def test_each_candidate_is_a_job_and_a_broken_first_one_counts(tmp_path, spelled):
    (tmp_path / "form.txt").write_text("wrong!")
    right = spelled("{python} {here}/watched.py")
    candidates = [f"{right} candidate", "false", right]
    words = [word for each in candidates for word in ("--candidate", each)]
    process = start(tmp_path, "--reference", right, *words)
    printed, _ = process.communicate()
    assert process.returncode == 1
    results = json.loads((tmp_path / "reports/results.json").read_text())["results"]
    assert {each["id"].partition(" against ")[0]: each["status"] for each in results} == dict(
        zip(candidates, ["fail", "crash", "pass"], strict=True)
    )
    assert len(re.findall(r"Running the reference$", printed, re.MULTILINE)) == 1
