import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from parity.cli.report import report
from parity.core.errors import UsageError
from parity.core.results import Results
from parity.report import merge, read_results
from parity.report.changes import compare
from parity.report.writing import render_json

LEAST = """{"schema": 1, "partial": false, "environment": {}, "results": [{
  "id": "dense.py::dense[units=13]-jax-tensor-parallel-2-float32-sgd-auto", "op": "Dense",
  "case": "dense", "backend": "jax", "engine": "tensor-parallel", "world_size": 2,
  "dtype": "float32", "optimizer": "sgd", "mode": "auto", "seed": 0, "steps": 2, "status": "fail",
  "checks": {"placement": "pass", "forward": "pass", "gradient": "fail"},
  "first_divergence": {"check": "gradient", "tensor": "dense/kernel", "step": 1},
  "split_fraction": 0.98, "collectives": null, "message": "…", "reproduce": null
}]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_any_unicode_encoding_is_read(tmp_path, encoding):
    (tmp_path / "results.json").write_bytes(LEAST.replace("\n", "\r\n").encode(encoding))
    assert read_results(tmp_path).results[0].message == "…"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "no such file"),
        (b" \n", "empty"),
        (LEAST[:150].encode(), "cut short"),
        (LEAST.encode("cp1252"), "not UTF-8"),
        (b"<!doctype html>", "not JSON"),
        (b"[" * 100_000, "nested more than"),
        (b"[]", "not a results.json"),
        (b'{"name": "package"}', "not a results.json"),
        (b'{"schema": 2, "results": 0}', "schema 2.*upgrade"),
        (LEAST.replace('"fail",', '"bad",').encode(), r"results\[0\].status: .*found 'bad'"),
        (LEAST.replace('"op"', '"po"').encode(), r"results\[0\].op: Field required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause_in_one_line(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "r.json").write_bytes(data)
    with pytest.raises(UsageError, match=rf"r\.json: .*{cause}") as error:
        read_results(tmp_path / "r.json")
    assert "\n" not in str(error.value)


def test_merging_keeps_the_worse_in_either_order(job):
    first = Results(
        results=[job(), job("Near", ratios={"loss": 3}), job("Own")],
        environment={"commit": "a", "date": "2026-01-02", "versions": {"keras": "3", "jax": "1"}},
        problems=["stale"],
    )
    second = Results(
        results=[job(status="crash"), job("Near", ratios={"loss": 1})],
        environment={"commit": "b", "date": "2026-01-01", "versions": {"keras": "3", "torch": "2"}},
        partial=True,
    )
    for runs in ([second, first], [first, second], [merge([first, second]), first]):
        merged = merge(runs)
        assert merged.results == [second.results[0], *first.results[1:]]
        assert merged.partial and merged.problems == ["stale"]
    assert merged.environment == {
        "commit": ["a", "b"],
        "date": "2026-01-02",
        "versions": {"keras": "3", "jax": "1", "torch": "2"},
    }


@pytest.mark.parametrize(
    ("before", "after", "title", "status"),
    [
        ("pass", "fail", "newly failing", 1),
        ("known-failure", "timeout", "newly failing", 1),
        (None, "error", "newly failing", 1),
        ("pass", None, "vanished", 1),
        ("pass", "skip", "no longer passing", 0),
        ("fail", "pass", "fixed", 0),
        ("fail", "skip", "with another status", 0),
        (None, "pass", "added", 0),
        ("fail", "fail", "nothing changed", 0),
    ],
)
def test_a_baseline_sets_the_exit_status(tmp_path, monkeypatch, job, before, after, title, status):
    monkeypatch.chdir(tmp_path)
    for name, state in {"old.json": before, "new.json": after}.items():
        jobs = [job(status=state)] if state else []
        (tmp_path / name).write_text(render_json(Results(results=jobs)))
    outcome = CliRunner().invoke(
        report, ["new.json", "--baseline", "old.json"], catch_exceptions=False
    )
    assert outcome.exit_code == status
    assert title in outcome.output
    assert not status or "❌" in (tmp_path / "reports/summary.md").read_text()
    assert all(
        title in (tmp_path / "reports" / f).read_text() for f in ("index.html", "summary.md")
    )


@pytest.mark.parametrize(
    ("was", "now", "flagged"), [(1, 3, True), (0.1, 1, False), (2.5, 3, False)]
)
def test_a_margin_is_flagged_when_it_shrinks_sharply_near_the_limit(job, was, now, flagged):
    old, new = (Results(results=[job(ratios={"loss": ratio})]) for ratio in (was, now))
    changes = compare(new, old)
    assert [c.note for c in changes.shrunk] == flagged * ["loss went from 25% to 75% of its limit"]
    assert not changes.regressed


def test_the_least_file_renders_without_numpy_or_a_framework(tmp_path):
    (tmp_path / "least.json").write_text(LEAST, encoding="utf-8")
    script = (
        "import sys;"
        "sys.modules.update(dict.fromkeys('numpy pandas keras jax tensorflow torch'.split()));"
        "from parity.cli.report import report; report(['least.json', 'least.json'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"1 of 1 job failed" in done.stdout
    assert len(json.loads((tmp_path / "reports/results.json").read_bytes())["results"]) == 1


def test_a_job_that_was_left_out_is_known_by_the_id_under_which_it_was_selected(job):
    old = job(status="pass").model_copy(update={"selected_as": "before its subject was built"})
    changes = compare(Results(left_out=[old.selected_as]), Results(results=[old]))
    assert (changes.left_out, changes.regressed) == ([old], False)
