"""A command pays for its libraries' imports once, and does everything else in each run."""

import contextlib
from collections import Counter
from pathlib import Path

import pytest

from parity.subjects.script.files.choosing import Files
from parity.subjects.script.job import run_script
from parity.subjects.script.request import Script
from parity.subjects.script.running.command import Commands

pytestmark = pytest.mark.needs("torch")

COUNTING = """
import os
def count(what):
    with open({log!r}, "a") as file:
        print(what, os.environ.get("WORLD_SIZE", 1), file=file)
"""
SCRIPT = """
import os
import torch
import library
import own

torch.manual_seed(0)
model = getattr(library, "model", None) or torch.nn.Linear(4, 4)
library.count(model.weight.dtype)
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if size > 1:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.linspace(-1, 1, 48).view(3, 4, 4):
    model(x.chunk(size)[rank]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def counted(tmp_path, monkeypatch, spelled):
    (logs := tmp_path / "logs").mkdir()
    (libraries := tmp_path / "work/site-packages").mkdir(parents=True)
    monkeypatch.chdir(libraries.parent)
    Path("train.py").write_text(SCRIPT)
    Path("own.py").write_text("import library\nlibrary.count('own')\n")

    def run(library, reference, candidate):
        text = COUNTING.format(log=str(logs / "log"))
        (libraries / "library.py").write_text(f"{text}count('library')\n{library}")
        sides = (spelled(f"PYTHONPATH=site-packages {each}") for each in (reference, candidate))
        with contextlib.closing(Commands(Files(writable=[logs]))) as commands:
            result = run_script(Script(*sides), commands=commands)
        assert (result.status, result.checks.get("precision")) == ("pass", "pass"), result
        return Counter((logs / "log").read_text().splitlines())

    return run


def test_ranks_import_their_libraries_once(counted):
    seen = counted("", *(f"{{torchrun}} --nproc-per-node {n} train.py" for n in (1, 2)))
    assert (seen["library 1"], seen["library 2"]) == (1, 2)
    assert (seen["own 1"], seen["own 2"]) == (4, 4)
    assert (seen["torch.float64 1"], seen["torch.float64 2"]) == (2, 2)


@pytest.mark.parametrize(
    ("library", "imports"),
    [
        ("import torch; torch.manual_seed(0); model = torch.nn.Linear(4, 4)", 1),
        ("open('made.txt', 'w').close()", 4),
        ("kept = open('own.py')", 4),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99]).start()", 4),
    ],
    ids=["builds a model", "writes a file", "keeps a file open", "starts a thread"],
)
def test_what_a_copy_would_lack_is_done_in_each_run(counted, library, imports):
    seen = counted(library, "{python} train.py", "WORLD_SIZE=1 {python} -u train.py")
    assert seen["library 1"] == imports + (2 if imports > 1 else 1)
    assert seen["torch.float64 1"] == 3
