"""Jobs of one module share their commands, so that torch is imported once for each."""

import contextlib
import shlex
import sys
from pathlib import Path

import pytest

from parity.subjects.script.job import run_script
from parity.subjects.script.request import Script
from parity.subjects.script.running.command import Commands

HERE = Path(__file__).parent
_WORDS = {
    "python": shlex.quote(sys.executable),
    "torchrun": f"{shlex.quote(sys.executable)} -m torch.distributed.run --standalone",
    "here": shlex.quote(str(HERE)),
    "examples": shlex.quote(str(HERE.parent.parent / "examples")),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Commands()) as commands:
        yield commands, tmp_path_factory.mktemp("scripts")


@pytest.fixture
def spelled():
    return lambda command: command.format(**_WORDS)


@pytest.fixture
def judge(shared, monkeypatch, spelled):
    commands, folder = shared
    monkeypatch.chdir(folder)

    def judge(reference, candidate, **options):
        candidate = spelled(candidate) if isinstance(candidate, str) else candidate
        options |= {"then": spelled(options["then"])} if "then" in options else {}
        return run_script(Script(spelled(reference), candidate, **options), commands=commands)

    return judge


@pytest.fixture
def zoo(judge):
    def zoo(form, **options):
        Path("form.txt").write_text(form)
        return judge("{python} {here}/zoo.py", "{python} {here}/zoo.py sharded", **options)

    return zoo
