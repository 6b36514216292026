"""Drives index.html in headless Chromium."""

import random

import pytest
from browsing import rows
from playwright.sync_api import expect

from parity.core.records import STATUSES
from parity.core.results import Results
from parity.report import page as page_module
from parity.report import write_reports


@pytest.fixture
def show(visit, tmp_path):
    def show(run, baseline=None, width=1280):
        write_reports(run, tmp_path, baseline)
        return visit(tmp_path, width=width)

    return show


@pytest.fixture(scope="module")
def run(job):
    row = {"check": "gradient", "step": 1, "floor": 1e-7, "shape": (4, 8)}
    heat_map = {"rows": "axis 0", "columns": "axis 1", "shape": (4, 8), "values": [[0, 0.5]]}
    wrong = {"name": "up/kernel", "status": "fail", "gap": 0.5, "ratio": 5e6, "cosine": 0.99961}
    wrong |= {"max_abs": 0.12049, "max_abs_index": (3, 7)}
    wrong["heat_map"] = heat_map | {"column_boundaries": [4]}
    weight = {"name": "up/kernel", "shape": (4, 8), "local_shapes": [(4, 4)] * 2}
    failed = job(
        backend="torch",
        status="fail",
        message="The gradient is off.",
        diagnosis=["It is twice the reference."],
        first_divergence={"check": "gradient", "tensor": "up/kernel", "step": 1},
        tensors=[row | {"name": "down/kernel", "status": "pass", "ratio": 0.5}, row | wrong],
        plan=[weight | {"state": "split"}],
        collectives={"all-reduce": 2},
        drift=[1e-7, 1e-3],
    )
    jobs = [job(ratios={"forward": 1}), job(backend="torch", case="fine"), failed]
    jobs += [job("Attention", backend, world_size=4) for backend in ("jax", "torch")]
    jobs += [job("Broken", backend, "error") for backend in ("jax", "torch")]
    jobs += [
        job("Conv", engine="jit", dtype="mixed_bfloat16", plan=[weight | {"state": "gathered"}])
    ]
    return Results(results=jobs, environment={"commit": "abc1234"})


def cell(page, label):
    return page.locator(f'#matrix [aria-label^="{label}:"]')


def test_filters_pick_rows_and_live_in_the_address(show, run):
    page = show(run)
    expect(page.locator("header")).to_contain_text("3 of 8 jobs failed")
    expect(page.locator(".where")).to_have_text(
        "On torch (2), jax (1). First diverging at gradient (1)."
    )
    expect(rows(page)).to_have_text(["Broken", "Dense", "Attention", "Conv"])
    for name, value, expected in [
        ("show", "failures", ["Broken", "Dense"]),
        ("show", "disagree", ["Dense"]),
        ("engine", "jit", ["Conv"]),
        ("dtype", "mixed_bfloat16", ["Conv"]),
        ("world_size", "4", ["Attention"]),
    ]:
        page.select_option(f"[name={name}]", value)
        expect(rows(page)).to_have_text(expected)
        assert page.url.endswith(f"#{name}={value}")
        page.go_back()
        expect(rows(page)).to_have_count(4)

    page.select_option("[name=backend]", "jax")
    page.fill("[name=q]", "DENSE")
    page.reload()
    expect(rows(page)).to_have_text(["Dense"])
    expect(page.locator("[name=q]")).to_have_value("DENSE")
    expect(page.locator("#matrix .cell")).to_have_text(["✓", "✓ 1", "✓", "✓", "✓"])


def test_a_cell_opens_its_worst_job(show, run):
    page = show(run)
    cell(page, "Dense, gradient, torch").click()
    expect(page.locator(".job")).to_have_count(2)
    body = page.locator(".job[open]")
    expect(body.locator(".tensors tbody tr").first.locator("td")).to_contain_text(
        ["up/kernel", "0.5", "1e-7", "5e6", "at [3, 7]", "0.99961", "0.13"]
    )
    text = body.inner_text()
    for fact in [
        "gradient of up/kernel, step 1",
        "twice the reference",
        "2 × (4, 4)",
        "2 all-reduce",
    ]:
        assert fact in text
    assert run.results[2].reproduce in text
    expect(body.locator("svg")).to_have_count(3)
    expect(body.locator(".boundary")).to_have_attribute("x1", "147")  # half way across


def test_a_link_opens_a_job_and_survives_a_reload(show, run):
    page = show(run, baseline=Results(results=run.results[:2]), width=380)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    page.locator("#failures").get_by_role("link", name="Dense").click()
    page.reload()
    expect(page.locator(".job-body")).to_contain_text("newly failing: new → fail")
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#drawer")).to_be_hidden()
    assert "job=" not in page.url


def test_the_keyboard_reaches_a_cell_and_returns_to_it(show, run):
    page = show(run)
    for key in ["/", "d", "e", "n", "s", "e", *["Tab"] * 6, *["ArrowRight"] * 8, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#drawer-title")).to_have_text("Dense · gradient · torch · 2 jobs")
    page.keyboard.press("Escape")
    expect(cell(page, "Dense, gradient, torch")).to_be_focused()


def test_every_outcome_has_a_symbol_of_its_own(show, job, run):
    jobs = [job(status, status=status) for status in STATUSES]
    jobs += [
        run.results[-1],
        job("Whole", split_fraction=0),
        job("Idle", checks={"loss": "not-run"}),
    ]
    page = show(Results(results=jobs))
    assert len(set(page.locator("#matrix .cell").all_inner_texts())) == len(STATUSES) + 3


def test_hostile_text_stays_text(show, hostile_run):
    page = show(hostile_run, baseline=Results())
    page.locator("#matrix .cell.fail").first.click()
    expect(page.locator(".tensors")).to_contain_text("</script><!--<img src=x onerror=alert(1)>")
    expect(page.locator(".tensors")).to_contain_text("NaN")
    for part in (".mesh", ".shards", ".layers", ".log", ".unexercised", ".own-line", ".scope"):
        expect(page.locator(part)).to_contain_text("<img src=x")
    expect(page.locator("img")).to_have_count(0)
    page.keyboard.press("Escape")
    page.locator("#failures a").first.click()
    expect(page.locator(".job")).to_have_count(1)
    expect(page.locator("img")).to_have_count(0)


def test_the_baselines_filter_lists_the_jobs_that_vanished(show, job):
    gone = [job("Gone"), job("Gone", "torch")]
    page = show(Results(results=[job(), job("New")]), Results(results=[job(), *gone]))
    expect(page.locator("#vanished")).to_be_empty()
    page.select_option("[name=show]", "changed")
    expect(rows(page)).to_have_text(["New"])
    expect(page.locator("#vanished li")).to_have_text([f"{each.id} was pass" for each in gone])
    page.fill("[name=q]", "torch")
    expect(page.locator("#vanished li")).to_have_count(1)
    expect(page.locator("#shown")).not_to_contain_text("Nothing matches")


def test_the_closest_call_may_be_a_tensor_that_passed_in_a_job_that_failed(show, job):
    row = {"check": "gradient", "step": 1}
    tensors = [row | {"name": "a", "status": "fail", "ratio": 90}]
    tensors.append(row | {"name": "b", "status": "pass", "ratio": 3.5})
    failed = job("Failed", status="fail", tensors=tensors, ratios={"loss": 2, "gradient": 90})
    page = show(Results(results=[job(ratios={"loss": 1}), failed]))
    page.locator("#evidence").get_by_role("link", name="3.5 times the floor").click()
    expect(page.locator("#drawer-title")).to_have_text("Failed · jax")


def test_showing_all_rows_moves_the_focus_to_the_first_new_one(show, job):
    page = show(Results(results=[job(f"Op{i:03}") for i in range(252)]))
    page.get_by_role("button", name="Show all 252").press("Enter")
    expect(page.locator("#matrix :focus")).to_have_text("Op250")


def test_without_javascript_what_was_not_exercised_is_still_said(browser, job, tmp_path):
    idle = job(unexercised=["Clipping never clipped."])
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        for jobs in ([idle], [idle, job("Other")]):
            write_reports(Results(results=jobs), tmp_path)
            page.goto((tmp_path / "index.html").as_uri())
            text = page.locator("main").inner_text()
            assert "not exercised" in text and "Clipping never clipped." in text


def test_a_run_without_jobs_says_so(show):
    expect(show(Results()).locator("h1")).to_contain_text("No job ran")


def test_a_large_run_keeps_the_closest_tensors_and_says_so(show, job, tmp_path, monkeypatch):
    def tensors():
        row = {"check": "forward", "step": 1, "status": "pass"}
        usual = [row | {"name": f"t{i}", "ratio": draw(), "gap": draw()} for i in range(99)]
        return [*usual, row | {"name": "closest", "ratio": 3}]

    draw = random.Random(0).random
    monkeypatch.setattr(page_module, "MAX_BYTES", 90_000)
    page = show(Results(results=[job(f"Op{i:02}", tensors=tensors()) for i in range(60)]))
    assert (tmp_path / "index.html").stat().st_size <= 90_000
    expect(page.locator("#trimmed")).to_be_visible()
    cell(page, "Op59, forward, jax").click()  # in the second chunk
    expect(page.locator(".tensors tbody tr").first).to_contain_text("closest")
    expect(page.locator(".job-body")).to_contain_text("of 100 tensors. results.json has all.")
    expect(page.locator(".job-body")).to_contain_text("op59.py")
