"""However a run ends, its finished verdicts stay, and its processes and temporary files go."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from parity.core.jobs import Case, Job, Source
from parity.core.results import Results
from parity.report import read_results, write_reports
from parity.session.journal import Journal

pytestmark = pytest.mark.needs("torch")

CASES = """
import pathlib, re
import numpy as np, parity

def pair(name):
    def candidate(t, world):
        pathlib.Path(name).touch()
        if name == "second" and pathlib.Path("hang").exists():
            re.match("(a+)+b", "a" * 99)  # it never lets another thread run
        return {"y": t["x"] + t["x"]}
    x = np.linspace(0.5, 1.5, 16, dtype="float32")
    return parity.Pair({"x": x}, lambda t: {"y": t["x"] * 2}, candidate)

@parity.case(backend="torch")
def first():
    return pair("first")

@parity.case(backend="torch")
def second():
    return pair("second")
"""


def start(folder, *flags, **options):
    (folder / "tmp").mkdir(exist_ok=True)
    command = [sys.executable, "-m", "parity", "run", "cases.py", "--backend", "torch", "-n", "1"]
    env = {**os.environ, "TMPDIR": str(folder / "tmp")}
    return subprocess.Popen([*command, *flags], cwd=folder, env=env, text=True, **options)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def statuses(folder):
    run = read_results(folder / "reports")
    return run.partial, {each.case: each.status for each in run.results}


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGKILL, -9), (signal.SIGHUP, 129)])
def test_a_killed_run_leaves_its_verdicts_and_nothing_else(tmp_path, ending, status):
    (tmp_path / "cases.py").write_text(CASES)
    (tmp_path / "hang").touch()
    run = start(tmp_path, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    wait_for((tmp_path / "second").exists)
    family = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(ending)
    assert run.wait() == status
    wait_for(lambda: not any(map(alive, family)))
    assert not list((tmp_path / "tmp").glob("parity-*"))
    assert statuses(tmp_path) == (True, {"first": "pass"})

    if ending == signal.SIGKILL:
        (journal,) = (tmp_path / "reports").iterdir()
        journal.write_text(journal.read_text() + '\n{"id": "cut sho')
    for name in ("hang", "first"):
        (tmp_path / name).unlink()
    assert start(tmp_path, "--resume").wait() == 0
    assert statuses(tmp_path) == (False, {"first": "pass", "second": "pass"})
    assert not (tmp_path / "first").exists()
    assert not list((tmp_path / "reports").glob("*.jsonl"))


def test_a_closed_pipe_costs_no_report_and_an_edit_is_not_resumed(tmp_path):
    (tmp_path / "cases.py").write_text(CASES)
    run = start(tmp_path, stdout=subprocess.PIPE)
    run.stdout.close()
    assert run.wait() == 0
    assert statuses(tmp_path) == (False, {"first": "pass", "second": "pass"})

    (tmp_path / "cases.py").write_text(CASES.replace('+ t["x"]', "* 3"))
    assert start(tmp_path, "--resume", "-k", "first").wait() == 1
    (job,) = json.loads((tmp_path / "reports" / "results.json").read_text())["results"]
    assert (job["status"], job["device"]) == ("fail", "cpu")


def test_a_resumed_run_that_is_killed_still_has_what_it_resumed(tmp_path):
    def verdict(name):
        job = Job(Case("", name, name, name, Source("pickle")), "torch")
        return job.result("pass", fingerprint=name)

    write_reports(Results(results=[verdict("kept"), verdict("outdated")]), tmp_path / "reports")
    os.utime(tmp_path / "reports" / "results.json", (0, 0))
    journal = Journal(tmp_path / "reports")
    journal.resumed = ["kept"]
    journal.add(verdict("new").model_dump_json())
    assert statuses(tmp_path) == (True, {"kept": "pass", "new": "pass"})
