"""What a reviewer sees and does on the page: on a phone, a laptop and a desktop, light and dark.

The failures come from the judge itself, given pieces with a known fault.
"""

from urllib.parse import quote

import numpy as np
import pytest
from browsing import each, rows, uncovered
from playwright.sync_api import expect

from parity.core.keys import LOSS, Key
from parity.core.mesh import Mesh
from parity.core.pieces import Piece, flat_pieces
from parity.core.records import SideRecord
from parity.core.results import Results
from parity.judge import waivers
from parity.judge.floors import distance
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.report import write_reports

VIEWS = [(width, scheme) for width in (390, 1024, 1440) for scheme in ("light", "dark")]
EPS = 2.0**-23
R = np.random.default_rng(0).normal(size=(8, 24)).astype("float32")
GRID = Mesh.named({"data": 2, "model": 2})
QKV = Key.of_variable("blocks.1.qkv.weight", "blocks.1.qkv", "weight")
HEAD = Key.of_variable("head.weight", "head", "weight")
LAYERS = ["embed", "blocks.0.qkv", "blocks.0.out", "blocks.1.qkv", "blocks.1.out", "head"]
RIGHT = {Key.of_layer(layer): R for layer in LAYERS}
STACK = 'Stack (most recent call first):\n  File "{}", line 1 in {}\n'
WAITING = STACK.format("/lib/torch/distributed/distributed_c10d.py", "all_reduce")


def judged(candidate, mesh=GRID, before=lambda verdict: None):
    """The fields of a job in whose reference every tensor is R."""
    verdict = Verdict(Tolerance(EPS), mesh)
    before(verdict)
    floors = dict.fromkeys(candidate, distance(R) * EPS)
    verdict.compare(1, dict.fromkeys(candidate, R), candidate, floors)
    return verdict.fields() | {"mesh": mesh.sizes, "world_size": mesh.size}


def with_zeros():
    """The loss has two findings: it is equal, and under a waiver that nothing covers."""
    zeros, verdict = np.zeros_like(R), Verdict(Tolerance(EPS), GRID)
    embed, exact, head = map(Key.of_layer, ("embed", "exact", "head"))
    reference = {embed: zeros, exact: R, head: zeros, LOSS: R[0, 0, ...]}
    verdict.compare(1, reference, reference | {head: R}, {})
    verdict.waive(waivers.LOSS_DIVISOR, 1, LOSS)
    return verdict.fields()


def fused(wrong):
    """Each rank along `model` has half of each of three kernels."""
    halves = [tuple(c for c in range(24) if c // 4 % 2 == half) for half in (0, 1)]
    return [
        Piece(rank, R[:, columns] * (2 if rank in wrong else 1), (range(8), columns))
        for rank, columns in enumerate(halves * 2)
    ]


@pytest.fixture(scope="module")
def jobs(job):
    def misplace(verdict):
        verdict.fact(QKV.under("placement"), 0, "every rank holds all of it")

    flat = flat_pieces(0, R.ravel()[:60], 0, R.shape)
    flat += flat_pieces(1, R.ravel()[60:] * 2, 60, R.shape)
    broken = {Key.of_layer(layer): R + 1 for layer in LAYERS[3:]}
    unmeasured = {Key.of_layer("head"): R[:4], QKV.gradient: np.full_like(R, np.inf)}
    logs = [f"--- rank {rank} ---\n" + "chatter\n" * 90 + WAITING for rank in (0, 1)]
    logs.append("--- rank 2 ---\n" + "chatter\n" * 90 + STACK.format("mine.py", "load_batch"))
    stages = {HEAD.gradient: [Piece(0, R * 2)], QKV.gradient: [Piece(1, R * 2)]}
    misplaced = judged(RIGHT, before=misplace)
    misplaced["ratios"]["placement"] = 0.0  # another of its tensors was measured, and passed
    return [
        job("Fused", **judged(RIGHT | {QKV.gradient: fused(wrong={1, 3})})),
        job("Flat", **judged({QKV.gradient: flat}, Mesh((3,)))),
        job("Stages", **judged(stages, Mesh.named({"stage": 2}))),
        job("Zeros", **with_zeros()),
        job("Forward", **judged(RIGHT | broken | {QKV.gradient: R * 2})),
        job("Unmeasured", **judged(RIGHT | unmeasured)),
        job("Misplaced", **misplaced),
        job("Hung", status="timeout", world_size=3, details="\n\n".join(logs)),
        job("Pair", status="crash", engine="pair"),
        job("Blind", status="inconclusive", message="Rounding is large.", ratios={"update": 0.5}),
        job("Known", status="known-failure", message="Listed: odd widths."),
        job("Drifting", steps=3, drift=[1e-7, 2e-6, 3e-5], unexercised=["Clipping never clipped."]),
        job("Elsewhere", "tensorflow"),
        job("Elsewhere", "torch"),
        *(job(f"Plain{i:02}") for i in range(40)),
    ]


@pytest.fixture(scope="module")
def reports(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    write_reports(Results(results=jobs, partial=True), folder / "many")
    write_reports(Results(results=jobs[:1]), folder / "one")
    return folder


@pytest.fixture(scope="module", params=VIEWS, ids=lambda view: f"{view[0]}-{view[1]}")
def view(request):
    return request.param


@pytest.fixture
def width(view):
    return view[0]


@pytest.fixture
def load(view, visit, reports):
    """A page that is already loaded only follows the fragment, which takes far less time."""
    return lambda fragment="#", name="many": visit(reports / name, fragment, *view)


@pytest.fixture
def opener(load, jobs):
    """Opens an operation's job by its address, all in one page, and gives its body."""
    page = load()

    def open_job(op):
        (job,) = (each for each in jobs if each.op == op)
        page.evaluate("hash => location.hash = hash", f"#job={quote(job.id)}")
        expect(page.locator(".job-body")).to_contain_text(job.id)
        assert page.locator("#drawer").evaluate("e => e.scrollWidth <= e.clientWidth")
        return page.locator(".job")

    return open_job


def test_the_pictures_point_at_ranks_and_layers(opener):
    body = opener("Fused")
    assert each(body.locator(".rank.fail"), "e.title") == [
        "rank 1 (data=0, model=1): wrong",
        "rank 3 (data=1, model=1): wrong",
    ]
    assert each(body.locator(".mesh tbody tr"), "e.textContent") == ["data=0✓ 0✗ 1", "data=1✓ 2✗ 3"]
    assert each(body.locator(".shards li"), "e.textContent") == [
        "ranks 0, 2 (model=0): across 0–3, 8–11, 16–19",  # noqa: RUF001
        "ranks 1, 3 (model=1): across 4–7, 12–15, 20–23",  # noqa: RUF001
    ]
    assert each(body.locator(".shard"), "e.textContent") == ["0,2"] * 3 + ["1,3"] * 3
    edges = each(body.locator(".boundary"), "Math.round(e.x1.baseVal.value * 24 / 294)")
    assert sorted(edges) == [4, 8, 12, 16, 20]

    # Rank 0 has two rows and a half. No line parts its own pieces, or crosses the whole tensor.
    body = opener("Flat")
    ends = "[e.y1, e.y2].map(y => Math.round(y.baseVal.value * 8 / 170))"
    assert sorted(each(body.locator(".boundary"), ends)) == [[2, 2], [2, 3], [3, 3]]
    assert each(body.locator(".rank"), "e.textContent") == ["✓ 0", "✗ 1", "○ 2"]
    assert each(body.locator(".shards li"), "e.textContent") == [
        "rank 0: down 0–1; down 2 across 0–11",  # noqa: RUF001
        "rank 1: down 2 across 12–23; down 3–7",  # noqa: RUF001
    ]

    body = opener("Forward")
    assert each(body.locator(".layers li:not(.branch)"), "e.className.slice(6)") == [
        *["pass"] * 3,
        "first",
        *["follows"] * 2,
    ]
    expect(body.locator("li.layer-first")).to_be_visible()
    assert body.locator(".mesh, .shard").count() == 0  # nobody said which rank computed it


def test_a_weight_that_one_stage_holds_is_named_after_its_rank(opener):
    body = opener("Stages")
    assert each(body.locator(".shards li"), "e.textContent") == [
        "rank 0 (stage=0): all of it",
        "rank 1 (stage=1): all of it",
    ]
    assert each(body.locator(".rank"), "e.textContent") == ["✗ 0", "○ 1"]


def test_each_tensor_is_listed_once_and_zeros_have_no_relative_error(opener):
    body = opener("Zeros")
    titles = ("tensor", "largest rel. error")
    names, errors = (body.locator(f'.tensors [data-title="{title}"]') for title in titles)
    assert each(names, "e.firstChild.data") == ["head", "loss", "embed", "exact"]
    assert each(errors, "e.textContent") == ["∞", "–", "–", "0"]  # noqa: RUF001
    expect(names.nth(1)).to_contain_text("gradient, which would cover that, did not pass")


def test_a_job_has_one_multiple_and_its_figures_are_whole(opener):
    body = opener("Fused")
    text = body.inner_text()
    assert text.count("times the floor; the limit is 4") == 2
    assert "× the limit" not in text and "of the limit" not in text
    whole = "e.getClientRects().length == 1 && e.getBoundingClientRect().right <= innerWidth"
    assert each(body.locator(".notice .figure"), whole) == [True, True]
    cells = body.locator(".tensors tbody tr").first.locator("td")
    fits = "e.scrollWidth <= e.clientWidth && e.getBoundingClientRect().right <= innerWidth"
    assert set(each(cells, fits)) == {True}
    inside = "e.getBBox().x >= 0 && e.getBoundingClientRect().right <= innerWidth"
    assert set(each(body.locator("svg text"), inside)) == {True}


def test_a_failure_without_a_figure_is_given_none(opener):
    body = opener("Unmeasured")
    chart = body.get_by_label("gap ÷ floor of each tensor")
    expect(chart).to_contain_text("off the scale: infinite or unmeasured")
    top = min(each(chart.locator("line.grid"), "e.y2.baseVal.value"))
    assert each(chart.locator("circle.fail"), f"e.cy.baseVal.value < {top} - 20") == [True, True]

    body = opener("Misplaced")
    expect(body.locator(".notice")).to_contain_text(
        "placement of blocks.1.qkv.weight, before the first step"
    )
    expect(body.locator(".no-chart")).to_be_visible()
    assert "step 0" not in body.inner_text()
    assert body.locator(".used").count() == 0
    expect(body.locator(".why")).to_contain_text("every rank holds all of it")


def test_a_job_without_a_verdict_shows_its_cause_and_its_own_checks(opener, tab):
    marked = each(tab.locator("#matrix .cell.crash"), "e.title.split(', ')[1]")
    assert marked == ["outputs"]
    assert "outputs" not in "".join(each(tab.locator("#matrix .cell.timeout"), "e.title"))
    body = opener("Hung")
    assert each(body.locator(".log > summary"), "e.textContent") == [
        "rank 2 hung here",
        "rank 0 was waiting in a collective",
        "rank 1 was waiting in a collective",
    ]
    stack = body.locator(".stack").first
    assert "in load_batch" in stack.inner_text() and uncovered(stack)


def test_drift_and_what_was_not_proven_or_not_exercised_are_shown(opener, tab):
    expect(tab.locator("header .notice")).to_contain_text("The run was cut short")
    expect(tab.locator("#unproven .finding")).to_contain_text(["Rounding is large", "odd widths"])
    expect(tab.locator("#unexercised")).to_contain_text("Clipping never clipped.")
    expect(opener("Blind").locator(".notice")).to_have_text("inconclusive: Rounding is large.")
    expect(opener("Known").locator(".notice")).to_have_text("known-failure: Listed: odd widths.")
    body = opener("Drifting")
    expect(body.locator(".unexercised")).to_have_text("Not exercised: Clipping never clipped.")
    heights = each(body.get_by_label("drift after").locator("circle"), "-e.cy.baseVal.value")
    assert len(heights) == 3 and heights == sorted(set(heights))


def test_searches_and_filters_show_their_result_and_back_undoes_them(load):
    page = load("#backend=mlx")
    everything = rows(page).count()
    assert everything == 53 and not page.locator("#filters .set").count()
    page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
    page.keyboard.type("/tf")
    expect(rows(page)).to_have_text(["Elsewhere"])
    assert uncovered(rows(page))
    page.go_back()
    expect(rows(page)).to_have_count(everything)
    expect(page.locator("[name=q]")).to_have_value("")

    page.fill("[name=q]", "slice of ranks")
    expect(rows(page)).to_have_text(["Fused"])
    page.go_back()
    expect(rows(page)).to_have_count(everything)
    page.evaluate("scrollTo(0, 0)")
    page.select_option("[name=show]", "unexercised")
    expect(rows(page)).to_have_text(["Drifting"])
    assert uncovered(rows(page))


def test_back_returns_to_a_search_that_was_entered(load):
    page = load()
    page.locator("[name=q]").focus()
    for text in ("fused", "flat"):
        page.keyboard.press("Control+a")
        page.keyboard.type(f"{text}\n")
    expect(rows(page)).to_have_text(["Flat"])
    page.go_back()
    expect(rows(page)).to_have_text(["Fused"])
    expect(page.locator("[name=q]")).to_have_value("fused")


def test_each_row_that_failed_says_so_beside_its_name(load, width):
    page = load("#show=failures")
    marks = page.locator("#matrix th .badge")
    assert each(marks, "e.ariaLabel") == ["crash", "timeout", *["fail"] * 7]
    assert rows(page).count() == 9 and all(map(uncovered, marks.all()))
    if width == 390:
        expect(page.get_by_role("button", name="Fused at gradient")).to_be_visible()
    assert not load("#q=plain0").locator("#matrix th .badge").count()


def test_after_a_count_the_skip_link_or_clearing_the_filters_tab_goes_to_the_search(load):
    page = load()
    for control, shown in [
        (page.locator(".counts a", has_text="timeout"), 1),
        (page.locator("#skip-link"), 1),
        (page.get_by_role("button", name="Clear the filters"), 53),
    ]:
        control.focus()
        assert uncovered(control)
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
        expect(rows(page)).to_have_count(shown)
        assert uncovered(page.locator("[name=q]:focus"))
    assert page.locator("a, button, input").first.get_attribute("id") == "skip-link"


def test_the_header_stays_and_the_focus_is_never_lost(load, width):
    load().evaluate("document.activeElement.blur()")  # as when a shared link is opened
    page = load("#op=Plain39&check=loss&on=jax")
    expect(page.locator("#drawer")).to_be_visible()
    page.keyboard.press("Escape")
    focused = page.locator("#matrix :focus")
    assert focused.get_attribute("title").startswith("Plain39, loss, jax:") and uncovered(focused)
    page.evaluate("scrollTo(0, 1e6)")
    assert uncovered(page.locator("#matrix thead th.op"))
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.evaluate("""() => {
        const press = (key) => new KeyboardEvent("keydown", {key, bubbles: true});
        for (const key of [...Array(30).fill("ArrowUp"), "ArrowLeft"])
            document.activeElement.dispatchEvent(press(key));
    }""")
    page.keyboard.press("ArrowLeft")
    assert focused.get_attribute("title").startswith("Plain09, placement") and uncovered(focused)
    assert uncovered(page.locator("#matrix thead th.op"))


def test_a_run_of_one_job_opens_on_its_verdict_and_its_command_can_be_copied(load, jobs, width):
    page = load(name="one")
    expect(page.locator("h1")).to_contain_text("The candidate differs from the reference")
    expect(page.locator(".notice.fail")).to_be_in_viewport(ratio=1)
    expect(page.locator(".rank.fail")).to_have_count(2)
    expect(page.locator("#operations")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    page.evaluate("() => { setTimeout = (later) => (window.later = later) }")
    button = page.get_by_label("Copy the command")
    button.click()
    expect(button).to_have_text("Copied")
    assert page.evaluate("getSelection().toString()").strip() == jobs[0].reproduce
    page.evaluate("later()")
    expect(button).to_have_text("Copy")


def test_a_scripts_devices_are_shown(job, visit, tmp_path):
    sides = {
        "reference": SideRecord(ranks=1, devices=1, device="stand-in", stood_in=["NCCL"]),
        "candidate": SideRecord(ranks=2, devices=2, device="cuda"),
    }
    write_reports(Results(results=[job(sides=sides)]), tmp_path)
    expect(visit(tmp_path).locator("#only-job")).to_contain_text(
        "reference on stand-in · candidate on cuda · stood in for, and not judged: NCCL"
    )
