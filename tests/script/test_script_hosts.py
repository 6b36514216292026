"""`--record` under `torchrun --nnodes 2`, on hosts that share no folder and no clock."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from parity.core.errors import UsageError
from parity.subjects.script.recording import open_recording

pytestmark = pytest.mark.needs("torch")
EXAMPLE = Path(__file__).parents[2] / "examples/script_training.py"
REFERENCE = "{python} {examples}/script_training.py"
ON_EACH_HOST = f"""
import os, pathlib, runpy, time, torch

pathlib.Path("checkpoint").write_text("overwritten")
if os.environ["GROUP_RANK"] == "1":  # its clock is an hour ahead, and it is the last to finish
    now, step = time.time, torch.optim.AdamW.step
    time.time = lambda: now() + 3600
    torch.optim.AdamW.step = lambda self: time.sleep(2) or step(self)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def record_on_two_hosts(top, *flags):
    """Returns the folder that their files have been copied to."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    hosts = []
    for number in range(2):
        work, temporary = (top / f"host{number}" / each for each in ("work", "tmp"))
        for each in (work, temporary):
            each.mkdir(parents=True)
        (work / "train.py").write_text(ON_EACH_HOST)
        (work / "checkpoint").write_text("the user's")
        launcher = f"-m torch.distributed.run {meeting} --node-rank {number} train.py"
        words = ["-m", "parity", "script", "--record", "recorded", "--", sys.executable]
        process = subprocess.Popen(
            [sys.executable, *words, *shlex.split(launcher), *flags],
            cwd=work,
            env=os.environ | {"TMPDIR": str(temporary)},
            stdout=subprocess.PIPE,
            text=True,
        )
        hosts.append((work, process))
    printed = [process.communicate()[0] for _, process in hosts]
    for number, (work, process) in enumerate(hosts):
        assert process.returncode == 0
        assert "1 of 2 ranks" in printed[number]
        assert "--nnodes 1 train.py" in printed[number]
        assert (work / "checkpoint").read_text() == "the user's"
        waited = time.time() - (work / f"recorded/rank{number}.jsonl").stat().st_mtime
        assert waited < 45, "it did not hear that the other host had finished"
        shutil.copytree(work / "recorded", top / "copied", dirs_exist_ok=True)
    return top / "copied"


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return record_on_two_hosts(tmp_path_factory.mktemp("right"), "--fsdp")


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    return record_on_two_hosts(tmp_path_factory.mktemp("wrong"), "--mean-of-means")


def test_the_right_script_passes(judge, right):
    result = judge(REFERENCE, right)
    assert (result.status, result.world_size) == ("pass", 2), result


def test_a_planted_fault_fails(judge, wrong):
    result = judge(REFERENCE, wrong)
    assert (result.status, result.first_divergence.check) == ("fail", "loss"), result


def test_the_files_of_every_host_are_needed_and_of_one_run(right, wrong, tmp_path):
    for path in right.glob("rank0.*"):
        shutil.copy(path, tmp_path)
    with pytest.raises(UsageError, match="Copy every host's files here"):
        open_recording(tmp_path)
    for path in wrong.glob("rank1.*"):
        shutil.copy(path, tmp_path)
    with pytest.raises(UsageError, match="left from another run"):
        open_recording(tmp_path)
