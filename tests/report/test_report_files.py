import csv
import errno
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt

from parity.core.errors import UsageError
from parity.core.records import STATUSES
from parity.core.results import Results
from parity.report import read_results, write_reports

FILES = {"results.json", "index.html", "summary.md", "junit.xml"}


def matrix(folder, backend="jax"):
    with open(folder / f"matrix-{backend}.csv", newline="", encoding="utf-8") as file:
        return {row.pop("op"): row for row in csv.DictReader(file)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_cell_holds_the_worst_of_its_jobs(tmp_path, job):
    pair = job("Pair", checks={"outputs": "pass", "replicas": "not-run"})
    jobs = [job(), job(status="fail", case="odd"), job(backend="torch"), pair]
    write_reports(Results(results=jobs), tmp_path)
    assert (tmp_path / "matrix-jax.csv").read_text().splitlines() == [
        "op,placement,forward,outputs,loss,gradient,update,replicas",
        "Dense,pass,pass,,pass,fail,fail,",
        "Pair,,,pass,,,,not-run",
    ]
    assert list(matrix(tmp_path, "torch")) == ["Dense"]
    assert matrix(tmp_path, "torch")["Dense"]["gradient"] == "pass"


@pytest.mark.parametrize("status", ["error", "crash", "timeout", "skip", "fail", "known-failure"])
@pytest.mark.parametrize("checks", [{}, {"placement": "pass"}])
def test_a_job_without_a_verdict_is_never_green(tmp_path, job, status, checks):
    jobs = [
        job(),
        job(status=status, case="b", checks=checks),
        job("Alone", "jax", status, checks={}),
    ]
    write_reports(Results(results=jobs), tmp_path)
    assert {cell for row in matrix(tmp_path).values() for cell in row.values()} == {status}


def test_a_known_failure_marks_only_the_checks_that_failed(tmp_path, job):
    write_reports(Results(results=[job(status="known-failure")]), tmp_path)
    assert list(matrix(tmp_path)["Dense"].values()) == 3 * ["pass"] + 2 * ["known-failure"]


def test_junit_reads_back_with_the_right_outcomes_and_totals(tmp_path, job):
    jobs = [job(status=status, case=status, message="why", seconds=0.5) for status in STATUSES]
    write_reports(Results(results=jobs, problems=["stale entry"], partial=True), tmp_path)
    report = JUnitXml.fromfile(str(tmp_path / "junit.xml"))
    jax, run = report
    outcomes = [[type(outcome) for outcome in test.result] for test in jax]
    assert outcomes == [[Error]] * 3 + [[Failure]] + [[Skipped]] * 3 + [[]]
    assert [test.name for test in jax] == [result.id for result in jobs]
    assert jobs[3].reproduce in list(jax)[3].result[0].text
    assert (jax.tests, jax.errors, jax.failures, jax.skipped, jax.time) == (8, 3, 1, 3, 4)
    assert (run.errors, report.tests, report.errors) == (2, 10, 5)


def test_hostile_text_stays_text_in_every_file(tmp_path, hostile_run):
    write_reports(hostile_run, tmp_path, baseline=Results())
    texts = {name: data.decode() for name, data in contents(tmp_path).items()}
    assert len(texts) == 6
    assert not any("\x00" in text or "\x1b" in text for text in texts.values())
    assert next(iter(matrix(tmp_path))).startswith("'=1+</script>")
    assert JUnitXml.fromfile(str(tmp_path / "junit.xml")).failures == 1
    assert "<img" not in texts["index.html"]

    shown = MarkdownIt("commonmark").enable("table").render(texts["summary.md"])
    assert not any(markup in shown for markup in ("<img", "<em>", "<a ", "<h1", "<!--"))
    assert (
        "Reason: =1+&lt;/script&gt;&lt;!--&lt;img src=x onerror=alert(1)&gt;|`*a*`[b](c)" in shown
    )
    assert "·✗</td>\n</tr>" in shown  # no "|" shifted the columns
    assert shown.count("@d") == 1  # in the command, where a mention does nothing

    json.loads(texts["results.json"], parse_constant=pytest.fail)
    again = read_results(tmp_path).results[0]
    assert math.isnan(again.tensors[0].gap) and again.ratios["update"] == math.inf
    assert again.message.endswith("\\udc80\n#")


def test_results_survive_a_round_trip_with_unknown_fields(tmp_path, job):
    run = Results(results=[job(later=[1]), job("Other")], environment={"a": 1}, note="kept")
    write_reports(run, tmp_path)
    assert read_results(tmp_path) == run


def test_the_summary_fits_a_comment_and_is_appended(tmp_path, job, monkeypatch):
    step = tmp_path / "step.md"
    step.write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step))
    long = {"message": "<" * 900, "diagnosis": ["<" * 900] * 5}
    write_reports(
        Results(results=[job(f"Op{i}", "jax", "fail", **long) for i in range(99)]), tmp_path
    )
    summary = (tmp_path / "summary.md").read_text()
    assert "99 of 99 jobs failed" in summary and len(summary) < 65_536
    assert step.read_text() == f"earlier\n{summary}"


def test_only_an_earlier_runs_matrices_are_removed(tmp_path, job):
    write_reports(Results(results=[job(backend="torch")]), tmp_path)
    (tmp_path / "matrix-notes.csv").write_text("op,owner\n")
    write_reports(Results(results=[job()]), tmp_path)
    assert set(contents(tmp_path)) == FILES | {"matrix-jax.csv", "matrix-notes.csv"}


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, job, monkeypatch):
    write_reports(Results(results=[job()]), tmp_path)
    before, write_text = contents(tmp_path), Path.write_text

    def fill_up(path, text, **options):
        write_text(path, text[:10], **options)
        if "junit" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_up)
    with pytest.raises(UsageError, match="No space left"):
        write_reports(Results(results=[job(status="fail")]), tmp_path)
    assert contents(tmp_path) == before


def test_runs_at_once_leave_one_runs_files(tmp_path, job):
    runs = [Results(results=[job(backend=f"b{i}")]) for i in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda run: write_reports(run, tmp_path / "shared"), runs))
    write_reports(read_results(tmp_path / "shared"), tmp_path / "alone")
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_an_unwritable_folder_is_a_usage_error(tmp_path, out):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"Can't write the report to .*file"):
        write_reports(Results(), tmp_path / out)
