import io

import pytest
from rich.console import Console

from parity.core.describing import describe, result_html
from parity.core.records import CHECKS
from parity.core.results import Results
from parity.report.overview import verdict, weak_placement
from parity.report.terminal import print_report


def printed(run, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    print_report(run, Console(file=file, width=80, force_terminal=False))
    return file.buffer.getvalue().decode(encoding).splitlines()


def test_the_matrix_puts_the_backends_side_by_side(job):
    failed = job(backend="tensorflow", status="fail", message="gap 3", diagnosis=["Doubled."])
    lines = printed(Results(results=[job(), failed, job(backend="torch", status="timeout")]))
    assert lines[:2] == [
        "operation  placement  forward  loss   gradient  update",
        "Dense      ✓ ✓ T      ✓ ✓ T    ✓ ✓ T  ✓ ✗ T     ✓ ✗ T",
    ]
    assert {"  gap 3", "  Doubled.", f"  {failed.reproduce}"} <= set(lines)
    assert lines[-1] == "2 of 3 jobs failed (1 timeout, 1 fail, 1 pass)"


def test_the_widest_matrix_fits_80_columns_and_a_command_is_never_wrapped(job):
    fields = {"checks": dict.fromkeys(CHECKS, "fail"), "reproduce": "parity run " + "x " * 90 + "y"}
    jobs = [job("Long" * 12 + "2D", b, "fail", **fields) for b in ("jax", "tensorflow", "torch")]
    lines = printed(Results(results=jobs))
    assert max(map(len, lines[:3])) <= 80
    assert "2D " in lines[1] and lines[1].count("✗") == 3 * len(CHECKS)
    assert lines.count(f"  {fields['reproduce']}") == 3


def test_many_failures_are_capped_and_counted(job):
    lines = printed(Results(results=[job(f"Op{i}", status="fail") for i in range(25)]))
    assert sum("parity run" in line for line in lines) == 10
    assert "15 more jobs failed; see index.html." in lines


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_hostile_text_is_printed_as_text(hostile_run, encoding):
    text = "\n".join(printed(hostile_run, encoding))
    assert r"[/red] \x00\x1b[2J\udc80" in text and "\x1b" not in text


def test_one_job_is_described_with_its_cause_before_its_effects(job):
    row = {"check": "gradient", "step": 1, "status": "fail", "gap": 0.5, "floor": 1e-7}
    tensors = [row | {"name": "effect", "downstream": True}, row | {"name": "cause"}]
    first = {"check": "gradient", "tensor": "cause", "step": 1}
    failed = job(status="fail", tensors=tensors, first_divergence=first, details="Traceback")
    text = describe(failed)
    assert "first divergence: gradient of cause, step 1" in text
    assert text.rindex("cause") < text.index("effect") < text.index("Traceback")
    assert "0.5  1e-07" in text and text.endswith(failed.reproduce)


def test_the_notebook_view_escapes(hostile_run):
    html = result_html(hostile_run.results[0])
    assert "&lt;img" in html and "<img" not in html and html.encode()


@pytest.mark.parametrize(
    ("statuses", "fields", "expected"),
    [
        (["pass", "known-failure"], {}, "pass"),
        ([], {}, "inconclusive"),
        (["pass", "skip"], {}, "inconclusive"),
        (["pass"], {"partial": True}, "inconclusive"),
        (["pass"], {"problems": ["stale"]}, "fail"),
        (["pass", "crash"], {"partial": True}, "fail"),
    ],
)
def test_the_verdict_is_green_only_for_a_whole_proof(job, statuses, fields, expected):
    run = Results(results=[job(status=status) for status in statuses], **fields)
    assert verdict(run).status == expected


@pytest.mark.parametrize(
    ("name", "state", "expected"),
    [
        ("down/bias", "replicated", ""),
        ("norm/gamma", "replicated", "replicated"),
        ("up/kernel", "gathered", "gathered"),
    ],
)
def test_a_pass_is_weaker_when_a_layer_did_not_run_on_shards(job, name, state, expected):
    plan = [
        {"name": n, "state": s, "shape": (), "local_shapes": []}
        for n, s in [("down/kernel", "split"), (name, state)]
    ]
    assert weak_placement(job(plan=plan, split_fraction=0.99)) == expected
