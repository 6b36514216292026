"""Scripts that start afresh under a launcher."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch")
REFERENCE = "{python} {examples}/script_training.py"


def on(ranks, flags):
    return f"{{torchrun}} --nproc-per-node {ranks} {{examples}}/script_training.py {flags}"


@pytest.mark.parametrize(
    "candidate",
    [
        pytest.param(f"{REFERENCE} --accumulate 4", marks=pytest.mark.slow),
        pytest.param(on(2, "--accumulate 2"), marks=pytest.mark.slow),
        pytest.param(on(2, "--fsdp"), marks=pytest.mark.slow),
        pytest.param(on(4, "--fsdp --tp 2"), marks=pytest.mark.slow),
    ],
)
def test_the_example_is_right(judge, candidate):
    result = judge(REFERENCE, candidate)
    assert result.status == "pass", result
    assert [note for note in result.notes if "Left out" in note] == []


@pytest.mark.slow
def test_the_example_is_wrong_under_its_flag(judge):
    result = judge(REFERENCE, on(2, "--mean-of-means"))
    assert (result.status, result.first_divergence.check) == ("fail", "loss")


def test_a_recording_under_torchrun_is_judged_later(judge, spelled):
    record = [sys.executable, "-m", "parity", "script", "--record", "by-torchrun", "--"]
    subprocess.run([*record, *shlex.split(spelled(on(2, "--fsdp")))], check=True)
    result = judge(REFERENCE, Path("by-torchrun"))
    assert (result.status, result.world_size) == ("pass", 2), result


@pytest.mark.parametrize(
    "names",
    [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_each_task_of_a_launcher_records_its_own_rank(judge, spelled, names):
    """The tasks join no process group, so only the launcher's variables tell them apart."""
    record = [sys.executable, "-m", "parity", "script", "--record", names[0], "--"]
    tasks = [
        subprocess.Popen(
            [*record, *shlex.split(spelled(REFERENCE))],
            env=os.environ | dict(zip(names, (str(rank), "2"), strict=True)),
        )
        for rank in range(2)
    ]
    assert [each.wait() for each in tasks] == [0, 0]
    result = judge(REFERENCE, Path(names[0]))
    assert (result.world_size, result.checks["replicas"]) == (2, "pass"), result
    assert "ranks 0, 1 get the same rows" in result.message


@pytest.mark.parametrize(
    "form",
    [
        "ddp! bfloat16",
        pytest.param("ddp! compiled!", marks=pytest.mark.slow),
        pytest.param("by-hand! 1x2 float64", marks=pytest.mark.slow),
        pytest.param("ddp! unseeded", marks=pytest.mark.slow),
        "ddp! zero-redundancy!",
        "fsdp1! original!",
        "all-reduce! own-clip",
    ],
)
def test_more_right_forms_pass(zoo, form):
    result = zoo(form)
    assert result.status == "pass", result


def test_a_hang_shows_where_each_rank_was(zoo):
    zoo("ddp!")  # so that no import counts towards the timeout
    result = zoo("ddp! hang!", timeout=15)
    assert result.status == "timeout"
    assert "after 1 of 2 steps" in result.message
    assert "Where rank 0 was" in result.details
    assert "in train" in result.details.partition("Where rank 1 was")[2].splitlines()[1]
