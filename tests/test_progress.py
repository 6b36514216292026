"""A long job is not silent."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from parity.cli import cli
from parity.session import runner

CASES = """
import time
import parity, torch

class Slow(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.1)
        return super().forward(x)

@parity.case(backend="torch", world_size=1, split=False)
def slow():
    return parity.TorchModule(Slow(4, 8), lambda copy, mesh: copy, inputs=torch.randn(8, 4))
"""


@pytest.mark.needs("torch")
def test_a_job_tells_its_step_and_the_time_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "SILENCE", 0.2)
    Path("cases.py").write_text(CASES)
    words = ["run", "cases.py", "--backend", "torch", "--optimizer", "sgd", "--steps", "4"]
    done = CliRunner().invoke(cli, words)
    assert done.exit_code == 0, done.output
    assert re.search(r"slow.*: at step 1 of 4\n", done.output)
    assert re.search(r"slow.*: at step 2 of 4 \(about \d+ s left\)\n", done.output)
