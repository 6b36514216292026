"""Broken parallel code hangs and crashes. Every other case still gets its verdict."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = pytest.mark.needs("torch")

CASES = """
import os, signal, time
import numpy as np, parity, torch

def pair(candidate, reference=lambda t: {"y": t["x"] * 2}):
    return parity.Pair({"x": np.linspace(0.5, 1.5, 16, dtype="float32")}, reference, candidate)

def right(t, world):
    return {"y": t["x"] + t["x"]}

case = parity.case(backend="torch", world_size=WORLD)
"""

BROKEN = """
@case
def segfaults():
    os.kill(os.getpid(), signal.SIGSEGV)

@case
def leaks():
    import keras
    os.environ["LEAKED"] = "yes"
    keras.layers.Dense.call = lambda self, x: x
    raise ValueError("after making a mess")

@case
def finds_no_leak():
    import keras
    assert "LEAKED" not in os.environ and keras.layers.Dense.call.__name__ == "call"
    return pair(right)

@case
def leaves_a_rank_waiting():
    def candidate(t, world):
        if world.rank == 1:
            torch.distributed.all_reduce(t["x"])
        return right(t, world)
    return pair(candidate)
"""


def start(tmp_path, cases, *flags, world=2):
    (tmp_path / "cases.py").write_text(CASES.replace("WORLD", str(world)) + cases)
    command = [sys.executable, "-m", "parity", "run", "cases.py", "--backend", "torch", "-n", "1"]
    return subprocess.Popen([*command, *flags], cwd=tmp_path, stdout=subprocess.PIPE, text=True)


def report(tmp_path):
    data = json.loads((tmp_path / "reports" / "results.json").read_text())
    return data, {result["case"]: result for result in data["results"]}


def test_each_way_of_dying_gets_its_own_verdict_and_spoils_no_other(tmp_path):
    run = start(tmp_path, BROKEN, "--timeout", "15")
    log = run.communicate()[0].splitlines()
    data, results = report(tmp_path)
    assert (run.returncode, data["partial"]) == (1, False)
    assert any("/4] error" in line and "after making a mess" in line for line in log)
    assert {name: result["status"] for name, result in results.items()} == {
        "segfaults": "crash",
        "leaks": "error",
        "finds_no_leak": "pass",
        "leaves_a_rank_waiting": "timeout",
    }
    assert "SIGSEGV" in results["segfaults"]["message"]
    assert "in segfaults" in results["segfaults"]["details"]
    assert "in all_reduce" in results["leaves_a_rank_waiting"]["details"].partition("rank 1")[2]
    assert "rank 1" in results["leaves_a_rank_waiting"]["message"]


def test_a_rank_that_exits_is_named_at_once_while_its_peer_still_waits(tmp_path):
    cases = """
@case
def exits():
    return pair(lambda t, world: os._exit(3) if world.rank else time.sleep(1000))
"""
    start(tmp_path, cases, "--timeout", "900").communicate(timeout=600)
    result = report(tmp_path)[1]["exits"]
    assert (result["status"], result["message"]) == ("crash", "rank 1 exited with status 3")


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_if_it_can_a_partial_report(tmp_path, sent):
    cases = """
@case
def finishes():
    return pair(right)

@case
def never_does():
    return pair(lambda t, world: (open("started", "w").close(), time.sleep(1000)))
"""
    run = start(tmp_path, cases, world=1)
    while not (tmp_path / "started").exists():
        assert run.poll() is None
        time.sleep(0.1)
    family = psutil.Process(run.pid).children(recursive=True)
    assert len(family) >= 2
    os.kill(run.pid, sent)
    run.communicate()
    _, left = psutil.wait_procs(family, timeout=10)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
    if sent == signal.SIGTERM:
        data, results = report(tmp_path)
        assert (run.returncode, data["partial"], list(results)) == (143, True, ["finishes"])


def test_a_killed_xdist_worker_leaves_a_partial_report_and_no_process(tmp_path):
    cases = """
@parity.case(backend="torch", world_size=1)
def finishes():
    return pair(right)

@parity.case(backend="torch", world_size=1)
def loses_its_pytest_worker():
    import psutil
    family = psutil.Process().parent().children(recursive=True)
    open("family", "w").write(" ".join(str(each.pid) for each in family))
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(1000)
"""
    (tmp_path / "cases.py").write_text(CASES.replace("WORLD", "1") + cases)
    command = [sys.executable, "-m", "pytest", "-n", "1", "--parity-backend", "torch"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    data, results = report(tmp_path)
    statuses = {name: result["status"] for name, result in results.items()}
    assert (data["partial"], statuses) == (
        True,
        {"finishes": "pass", "loses_its_pytest_worker": "crash"},
    )
    pids = set(map(int, (tmp_path / "family").read_text().split()))
    _, left = psutil.wait_procs([p for p in psutil.process_iter() if p.pid in pids], timeout=10)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
