"""What the page is given: ranks, logs and commands; a large run's file; and the DataFrame."""

import shlex
import sys
from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Piece, join
from parity.core.results import Results
from parity.judge.floors import distance
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.report import read_results, thinning, write_reports
from parity.report.logs import by_process
from parity.selftest import trials
from parity.session.selection.expand import matching
from parity.session.selection.settings import Settings

R = np.random.default_rng(0).normal(size=(2, 4, 6)).astype("float32")
WEIGHT = Key.of_variable("w", "dense", "weight")
GRID = Mesh.named({"data": 2, "model": 2})


def judged(pieces, mesh=GRID):
    verdict, key = Verdict(Tolerance(2.0**-23), mesh), WEIGHT.gradient
    verdict.compare(1, {key: R}, {key: pieces}, {key: distance(R) * 2.0**-23})
    return verdict.fields()


@pytest.mark.parametrize("error", [1.0, np.nan])
def test_a_tensor_that_is_split_twice_has_a_rectangle_for_each_rank(error):
    pieces = []
    for rank in range(4):
        rows, columns = (
            range(rank // 2 * 2, rank // 2 * 2 + 2),
            range(rank % 2 * 3, rank % 2 * 3 + 3),
        )
        index = (range(2), rows, columns)
        pieces.append(Piece(rank, R[np.ix_(*index)] + (error if rank == 2 else 0), index))
    fields = judged(pieces)
    assert (fields["blame"].holders, fields["blame"].wrong) == ([0, 1, 2, 3], [2])
    heat_map = fields["tensors"][0].heat_map
    for shard in heat_map.shards:
        block = np.array(heat_map.values)[slice(*shard.rows), slice(*shard.columns)]
        assert block.size == 12 and set((block != 0).ravel()) == {shard.ranks == [2]}


def test_no_rank_is_blamed_for_its_term_of_a_sum_or_near_the_limit():
    assert judged([Piece(0, R, term=0), Piece(1, R, term=1)], Mesh((2,)))["blame"] is None
    near = judged([Piece(0, R), Piece(1, R * np.float32(1 + 8 * 2.0**-23))], Mesh((2,)))
    assert near["status"] == "fail" and near["blame"] is None


def test_replicas_that_differ_from_the_start_are_apart_and_neither_is_called_wrong():
    verdict = Verdict(Tolerance(2.0**-23), Mesh((3,)))
    copies = join([Piece(0, R), Piece(1, R), Piece(2, R + 1)])
    verdict.compare_copies(WEIGHT, 0, copies, distance(R) * 2.0**-23)
    blame = verdict.fields()["blame"]
    assert (blame.holders, blame.wrong, blame.apart) == ([0, 1, 2], [], [2])


def test_a_scripts_output_and_stacks_are_joined_by_rank():
    details = (
        "The end of the output of rank 0:\nloss 1\n\nThe end of the output of the command:\nbye\n\n"
        'Where rank 0 was, innermost first:\n  File "/a/torch/autograd/graph.py", line 1\n\n'
        'Where rank 1 was, innermost first:\n  File "train.py", line 9'
    )
    assert [(log["process"], log["state"], log["output"]) for log in by_process(details)] == [
        ("rank 1", "hung", ""),
        ("rank 0", "unsure", "loss 1"),
        ("the command", "", "bye"),
    ]


def test_the_command_of_each_selftest_job_has_no_path_and_selects_it_alone():
    jobs = [job for _, job in trials.plan(Settings(seed=3), None)]
    for job in (each for each in jobs if each.engine_name != "script"):  # those have their own
        *start, keyword, backend_flag, backend, _, _, seed_flag, seed = shlex.split(job.command())
        assert start == ["parity", "selftest", "-k"]
        assert (backend_flag, seed_flag, seed) == ("--backend", "--seed", "3")
        assert matching([each for each in jobs if each.backend == backend], keyword) == [job]
    for other in (replace(jobs[0], steps=5), replace(jobs[0], mesh=Mesh((4,)))):
        assert other.command().startswith("parity run ")


def test_a_large_run_drops_only_the_passing_tensors_furthest_from_the_limit(
    job, tmp_path, monkeypatch
):
    row = {"check": "forward", "step": 1}
    passing = [row | {"name": f"t{i}", "status": "pass", "ratio": i / 100} for i in range(100)]
    failing = [row | {"name": f"f{i}", "status": "fail", "ratio": 9} for i in range(70)]
    jobs = [job(f"Op{i}", tensors=passing) for i in range(20)]
    jobs.append(job(status="fail", tensors=passing + failing))
    monkeypatch.setattr(thinning, "MAX_BYTES", 170_000)
    write_reports(Results(results=jobs), tmp_path)
    assert (tmp_path / "results.json").stat().st_size < 171_000
    first, *_, failed = read_results(tmp_path).results
    assert [each.name for each in first.tensors] == [f"t{i}" for i in range(88, 100)]
    assert (first.tensors_left_out, failed) == (88, jobs[-1])
    assert len(jobs[0].tensors) == 100  # the caller's are untouched

    monkeypatch.setattr(thinning, "MAX_BYTES", 1)
    write_reports(read_results(tmp_path), tmp_path)
    first, *_, failed = read_results(tmp_path).results
    assert (first.tensors_left_out, failed.tensors_left_out, len(failed.tensors)) == (100, 100, 70)


def test_results_are_a_dataframe_with_a_row_per_job(job, tmp_path):
    first = {"check": "gradient", "tensor": "up/kernel", "step": 1}
    failed = job("Conv", "torch", "fail", first_divergence=first, ratios={"loss": 1, "gradient": 9})
    write_reports(Results(results=[job(), failed]), tmp_path)
    frame = parity.read_results(str(tmp_path))
    assert list(frame["status"]) == ["pass", "fail"]
    (row,) = frame.query("ratio > 4").itertuples()
    assert (row.id, row.gradient, row.first_tensor) == (failed.id, "fail", "up/kernel")
    assert (row.mesh, row.first_step) == ({"world": 2}, 1)

    write_reports(Results(), tmp_path)
    empty = parity.read_results(tmp_path / "results.json")
    assert empty.empty and list(empty.columns) == list(frame.columns)


def test_without_pandas_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(parity.UsageError, match=r"keras-parity\[pandas\]"):
        parity.read_results(tmp_path)
