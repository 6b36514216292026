"""The study of generated scripts: its plan, and the labels that it gives without the harness."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch")

STUDY = Path(__file__).parents[1] / "benchmarks" / "unseen_scripts"
# In a process of its own: the study forks, and its modules have names that others have too.
PROGRAM = """
import json, sys, torch
torch.set_num_threads(1)
from changes import catalogue
from effects import measured
from plan import FIRST_ID, drawn, ids_of

jobs = {half: [drawn(half, each) for each in ids_of(half)] for half in FIRST_ID}
summed = next(each for each in jobs["tuning"] if each["mutant"] == "SumForMean")
print(json.dumps({
    "jobs": jobs,
    "changes": {half: list(catalogue(half)) for half in FIRST_ID},
    "right": measured(summed | {"mutant": None}),
    "faulty": measured(summed),
    "imports_parity": "parity" in sys.modules,
}))
"""


@pytest.fixture(scope="module")
def study():
    words = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(words, cwd=STUDY, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("half", ["tuning", "unseen"])
def test_a_half_has_enough_jobs_and_uses_all_of_its_changes(study, half):
    jobs = study["jobs"][half]
    for faulty in (False, True):
        dtypes = [each["dtype"] for each in jobs if bool(each["mutant"]) == faulty]
        assert len(dtypes) >= 155
        assert 3 * dtypes.count("bfloat16") == len(dtypes)
    for dtype in ("float32", "bfloat16"):
        used = set()
        for job in (each for each in jobs if each["dtype"] == dtype):
            used |= {job["mutant"], *job["features"]["parts"], *job["features"]["rewrites"]}
        unused = len(set(study["changes"][half]) - used)  # a count: the names stay unread
        assert unused == 0


def test_the_halves_share_no_id_seed_or_change(study):
    tuning, unseen = (
        {
            *study["changes"][half],
            *(n for job in jobs for n in (job["id"], job["features"]["seed"])),
        }
        for half, jobs in study["jobs"].items()
    )
    shared = tuning & unseen
    assert not shared


def test_a_right_and_a_faulty_job_get_their_labels_without_the_harness(study):
    assert study["right"]["effect"] is None
    assert study["right"]["agreement"] < 1e-10
    assert study["faulty"]["effect"] > 0.99  # its gradients are twice the right ones
    assert not study["imports_parity"]
