"""A large model is judged on little disk, and nothing is missed for it."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from parity.subjects.script import pool, sparing
from parity.subjects.script.running import progress, room
from parity.subjects.script.running.keeping import Keeper

pytestmark = pytest.mark.needs("torch")
WEIGHTS = 4 * 4 * 2048 * 256


def bytes_in(folder):
    return sum(each.stat().st_size for each in folder.glob("[!.]*") if each.suffix != ".draft")


@pytest.fixture
def large(judge, shared, monkeypatch):
    seen, sweep = SimpleNamespace(said=[], peak=0), Keeper.sweep
    seen.pool = shared[0].folder / "pool"

    def measured(keeper):
        seen.peak = max(seen.peak, bytes_in(seen.pool))
        sweep(keeper)

    monkeypatch.setattr(sparing, "LARGE", 2**19)
    monkeypatch.setattr(Keeper, "sweep", measured)
    monkeypatch.setattr(progress.Clock, "say", lambda clock, text: seen.said.append(text))

    def run(form):
        Path("form.txt").write_text(form)
        seen.result = judge("{python} {here}/large.py", "{python} {here}/large.py sharded")
        seen.started_over = any("Starting over" in each for each in seen.said)
        assert bytes_in(seen.pool) == 0
        return seen

    return run


@pytest.mark.parametrize(("form", "most"), [("odd mask", 12), ("fsdp", 12), ("columns", 24)])
def test_a_right_script_passes_on_little_disk(large, form, most):
    seen = large(form)
    assert (seen.result.status, seen.started_over) == ("pass", False), seen.result
    assert all(judged == total for judged, total in seen.result.compared.values())
    assert sparing.OF_SUMS in seen.result.notes
    assert WEIGHTS < seen.peak < most * WEIGHTS


@pytest.mark.parametrize(
    ("form", "check", "tensor"),
    [
        pytest.param("entry!", "forward", "act", marks=pytest.mark.slow),
        ("columns swap!", "forward", "act"),
        pytest.param("mask logits-off!", "forward", "output", marks=pytest.mark.slow),
        ("after-clipping!", "update", "up.weight"),
        ("slot!", "update", "up.weight"),
        ("replica!", "state", "up.weight"),
    ],
)
def test_one_wrong_entry_is_found(large, form, check, tensor):
    result = large(form).result
    assert (result.status, result.first_divergence.check) == ("fail", check), result
    assert tensor in result.first_divergence.tensor
    assert any("at large.py:" in each for each in result.diagnosis)


@pytest.mark.parametrize("form", ["columns unaligned", "eps-if-wide!"])
def test_it_starts_over_if_it_needs_what_it_did_not_keep(large, form):
    seen = large(form)
    assert (seen.result.status, seen.started_over) == ("pass", True), seen.result
    assert seen.result.compared["forward"] == (12, 12)
    assert sparing.OF_SUMS not in seen.result.notes


def test_a_job_that_would_not_fit_is_refused_before_the_candidate_runs(large, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * WEIGHTS))
    seen = large("")
    assert seen.result.status == "error"
    assert "TMPDIR has 42 MB free. Set TMPDIR to a larger disk" in seen.result.message
    assert not any("candidate" in each for each in seen.said)


def test_ranks_that_would_not_fit_in_memory_are_refused(large, monkeypatch):
    monkeypatch.setattr(room, "memory_limit", lambda: 12 * WEIGHTS)
    result = large("").result
    assert result.status == "error"
    assert "this machine has 101 MB. Judge fewer layers or ranks" in result.message


def test_a_disk_that_fills_is_no_crash_of_the_script(large, shared, monkeypatch):
    def usage(_):
        is_full = bytes_in(shared[0].folder / "pool") > 3 * WEIGHTS
        return SimpleNamespace(free=0 if is_full else 100 * WEIGHTS)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    result = large("").result
    assert (result.status, result.message[:16]) == ("error", "The disk is full")


def test_a_long_run_says_where_it_is(large, monkeypatch):
    monkeypatch.setattr(progress, "EVERY", 0.0)
    assert "  at step 2 of 2" in large("").said


def test_the_time_left_follows_from_the_first_runs():
    clock = progress.Clock((said := []).append)
    for side in ("reference", "candidate", "reference"):
        clock.has_run(side, 30.0)
        clock.say(side)
    assert said == ["reference", "candidate (about 4 min left)", "reference (about 4 min left)"]


def test_shards_have_the_parts_of_their_whole_and_any_change_has_others():
    whole = np.random.default_rng(0).random((2048, 512), np.float32)

    def names(array):
        return pool.names_of(array.ravel().view(np.uint8).data)

    assert names(whole) == sum(map(names, np.split(whole, 4)), ())
    swapped, last_bit = whole[[1, 0, *range(2, 2048)]], whole.copy()
    last_bit[-1, -1] = np.nextafter(last_bit[-1, -1], np.float32(2))
    assert len({names(each) for each in (whole, -whole, swapped, last_bit)}) == 4
