"""From a real run on two backends to its page."""

import subprocess
import sys

import pytest
from browsing import each, rows, uncovered
from playwright.sync_api import expect

pytestmark = pytest.mark.needs("jax", "torch")

CASES = """
import numpy as np
import parity

def pair(candidate):
    x = np.linspace(0.5, 1.5, 8)
    return parity.Pair({"x": x}, lambda t: {"y": t["x"] * 2}, lambda t, _: {"y": candidate(t["x"])})

@parity.case(op="Double")
def added():
    return pair(lambda x: x + x)

@parity.case(op="Double")
def wrong_on_torch():
    return pair(lambda x: x * (4 if "torch" in type(x).__module__ else 2))

@parity.case(op="Raises")
def raises():
    return pair(lambda x: x.no_such_thing)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    (folder / "mine.py").write_text(CASES)
    flags = ["--backend", "jax,torch", "--world-size", "1", "--out", "."]
    command = [sys.executable, "-m", "parity", "run", "mine.py", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return folder


def test_backends_stand_side_by_side_and_a_cell_has_the_worst_of_its_jobs(visit, folder):
    page = visit(folder, "#show=disagree", 390)
    expect(rows(page)).to_have_text(["Double"])
    cells = page.locator('.cell[title^="Double, outputs"]')
    assert each(cells, "e.title.split(', ')[2]") == [
        "jax: pass in 2 of 2 jobs",
        "torch: fail in 1 of 2 jobs",
    ]
    cells.last.click()
    expect(page.locator(".job > summary strong")).to_have_text(["wrong_on_torch", "added"])
    expect(page.locator(".job[open] .diagnosis")).to_contain_text("a constant factor, 2")
    page.locator(".job > summary").last.click()
    expect(page.locator(".job .notice.pass")).to_be_visible()
    assert "added-torch" in page.url


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_an_error_shows_the_line_of_the_case_that_raised(visit, folder, backend):
    page = visit(folder, f"#op=Raises&on={backend}", 390)
    own = page.locator(".own-line")
    expect(own).to_contain_text("mine.py:19, in <lambda>return pair(lambda x: x.no_such_thing)")
    assert uncovered(own) and uncovered(page.locator(".command pre"))
