"""The first screen of a script's page: on a phone and a desktop, light and dark."""

import pytest
from browsing import each, uncovered
from playwright.sync_api import expect

from parity.core.frames import own_frame
from parity.core.results import Results
from parity.report import write_reports
from parity.report.titles import title
from parity.subjects.script.running import outcome

REFERENCE, CANDIDATE = (f"torchrun --nproc-per-node {n} train.py --a x-torch-y" for n in (1, 2))
CAUSES = ["It is twice the reference: a sum may be done too often.", "Say --dtype bfloat16."]
LIBRARIES = ["/env/site-packages/torch/nn/module.py", "/src/parity/subjects/script/probe/a.py"] * 9
MINE = "/home/me/parity/train.py"


def script(job, status, **fields):
    named = {"id": f"{CANDIDATE} against {REFERENCE}", "reproduce": f"parity script -- {CANDIDATE}"}
    return job("train.py", "torch", status, engine="script", **named | fields)


def traceback(rank, line, source, exception):
    frames = [(MINE, 90, "main()"), (MINE, line, source), *((f, 1, "run()") for f in LIBRARIES)]
    lines = ["Traceback (most recent call last):"]
    for path, number, text in frames:
        lines += [f'  File "{path}", line {number}, in train', f"    {text}", "    ^^^"]
    return "\n".join(f"[rank{rank}]: {each}" for each in [*lines, exception])


@pytest.fixture(scope="module")
def reports(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    logs = {
        "rank 0": traceback(0, 12, "loss.backward()", "RuntimeError: Connection closed by peer"),
        "rank 1": traceback(1, 11, "loss = model(x)", "RuntimeError: shapes differ"),
    }
    stack = [f'  File "{path}", line 7 in train' for path in [*LIBRARIES[:1] * 15, MINE, "b.py"]]
    (folder / "9.stack").write_text("\n".join(["Stack (most recent call first):", *stack]))
    (folder / "9.rank").write_text("1")
    row = {"check": "start", "step": 0, "status": "pass"}
    jobs = {
        "pass": script(
            job,
            "pass",
            checks={"start": "pass", "placement": "pass", "loss": "pass", "precision": "not-run"},
            compared={"start": (9, 9), "loss": (3, 4), "precision": (0, 0)},
            steps_judged=3,
            split_fraction=0,
            sides={
                "reference": {"ranks": 1, "devices": 1},
                "candidate": {"ranks": 2, "devices": 2},
            },
            waivers=[{"name": "unseen output", "tensors": ["head"], "covered_by": "loss"}],
            unexercised=["Clipping never clipped."],
            tensors=[row | {"name": f"w{i}"} for i in range(9)] + [row | {"name": "x", "ratio": 0}],
        ),
        "fail": script(
            job,
            "fail",
            first_divergence={"check": "gradient", "tensor": "up.weight", "step": 1},
            message="gradient fails at up.weight, step 1.",
            diagnosis=CAUSES,
        ),
        "crash": script(
            job,
            "crash",
            message=f"The candidate exited with status 1{outcome._exception(logs)}.",
            details="\n\n".join(outcome._ends_of_logs(logs)),
        ),
        "timeout": script(job, "timeout", details="\n\n".join(outcome._stacks(folder))),
    }
    for name, result in jobs.items():
        write_reports(Results(results=[result]), folder / name)
    write_reports(Results(results=[jobs["fail"], job()]), folder / "many")
    return folder


@pytest.fixture(params=["390-light", "390-dark", "1440-light", "1440-dark"])
def load(request, visit, reports):
    width, scheme = request.param.split("-")

    def load(name):
        page = visit(reports / name, "", int(width), scheme)
        expect(page.locator(".command, .finding").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= int(width)
        return page

    return load


def test_a_failure_shows_its_two_commands_and_every_cause(load):
    page = load("fail")
    expect(page.locator(".side")).to_have_text([f"Reference {REFERENCE}", f"Candidate {CANDIDATE}"])
    expect(page.locator(".notice")).to_contain_text("that passed: placement, forward, loss")
    expect(page.locator(".diagnosis li")).to_have_text(CAUSES)
    assert uncovered(page.locator(".command pre"))
    expect(load("many").locator(".finding")).to_contain_text(" ".join(CAUSES))


def test_a_pass_says_at_the_top_what_was_judged_and_what_was_not(load):
    page = load("pass")
    assert dict(each(page.locator(".scope dt"), "[e.innerText, e.nextSibling.innerText]")) == {
        "Steps judged": "3",
        "Ranks": "reference 1, candidate 2",
        "Tensors compared": "start 9 of 9, loss 3 of 4",
        "Waived": "unseen output, covered by loss: head",
        "Checks not run": "precision",
    }
    assert uncovered(page.locator(".unexercised"))  # which is below those
    expect(page.locator("#only-job .legend")).to_contain_text(
        "✓rplacement (pass, with a layer left replicated)"
    )
    expect(page.locator(".tensors .words").first).to_have_text("x")


def test_a_crash_and_a_timeout_show_the_users_line_and_the_command(load):
    page = load("crash")
    own = page.locator(".own-line")
    expect(own).to_have_text(f"Your code, on rank 1: {MINE}:11, in trainloss = model(x)")
    assert uncovered(own) and uncovered(page.locator(".command pre"))
    log = page.locator(".log").first
    assert "module.py" not in log.inner_text() and "shapes differ" in log.inner_text()
    log.get_by_text("frames in libraries").click()
    assert "module.py" in log.inner_text()

    page = load("timeout")
    expect(own).to_have_text(f"Your code, on rank 1: {MINE}:7, in train")
    assert uncovered(own) and uncovered(page.locator(".command pre"))


@pytest.mark.parametrize(
    ("candidate", "reference", "flags"),
    [
        ("run 2 'cats against dogs'", "run 1 'cats against dogs'", "-- run 2 'cats against dogs'"),
        ("run --play against b", "run a", "--reference 'run a' --candidate 'run --play against b'"),
        ("run b", "run a against c against d", "--reference 'run a against c against d' -- run b"),
    ],
)
def test_a_command_may_have_the_word_that_joins_the_two(job, candidate, reference, flags):
    named = {"id": f"{candidate} against {reference}", "reproduce": f"parity script {flags}"}
    assert title(script(job, "pass", **named)) == ("", reference, candidate)


def test_a_cases_name_may_hold_its_backends(job):
    assert title(job(backend="torch", case="a[from=x-torch-y]")).name == "a[from=x-torch-y]"


def test_an_earlier_traceback_and_a_launcher_have_no_line_of_the_users():
    launcher = 'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>'
    assert own_frame(f"{traceback(0, 5, 'retry()', 'OSError')}\n{launcher}") is None
