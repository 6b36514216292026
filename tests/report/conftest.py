import os
import shutil
from pathlib import Path

import pytest

from parity.core.results import Result, Results

CHECKS = ("placement", "forward", "loss", "gradient", "update")


def _job(op="Dense", backend="jax", status="pass", case="plain", **fields):
    axes = {"engine": "tensor-parallel", "world_size": 2, "dtype": "float32"} | {
        axis: fields.pop(axis) for axis in ("engine", "world_size", "dtype") if axis in fields
    }
    checks = dict.fromkeys(CHECKS, "pass")
    if status in ("fail", "known-failure"):
        checks |= {"gradient": "fail", "update": "fail"}
    elif status == "inconclusive":
        checks["update"] = "inconclusive"
    elif status != "pass":
        checks = {}
    name = f"{op.lower()}.py::{case}-{backend}-{'-'.join(map(str, axes.values()))}-sgd-auto"
    usual = {"id": name, "optimizer": "sgd", "mode": "auto", "seed": 0, "steps": 2, "k": 4}
    usual |= {"checks": checks, "reproduce": f"parity run -k '{name}'"}
    return Result(op=op, case=case, backend=backend, status=status, **axes, **usual | fields)


@pytest.fixture(scope="session")
def job():
    """Builds a result, with the checks that its status implies."""
    return _job


@pytest.fixture(scope="session")
def hostile_run():
    """Markup, formulas, unprintable characters and non-finite numbers, wherever they can go."""
    text = "=1+</script><!--<img src=x onerror=alert(1)>|`*a*`[b](c) @d [/red] \x00\x1b[2J\udc80\n#"
    nan, inf = float("nan"), float("inf")
    figures = dict.fromkeys(("gap", "floor", "ratio", "max_abs", "cosine"), nan) | {"max_rel": inf}
    heat_map = {"rows": text, "columns": text, "shape": (1, 2), "values": [[nan, inf]]}
    mesh = {text: 2, "b": 1}
    heat_map |= {"mesh": mesh, "shards": [{"ranks": [0], "rows": (0, 1), "columns": (0, 2)}]}
    tensor = {"check": "gradient", "name": text, "step": 1, "status": "fail", "note": text}
    tensor["layer"] = text
    weight = {"name": text, "shape": (2,), "state": "split", "local_shapes": [(1,)], "reason": text}
    failed = _job(
        op=text,
        case=text,
        status="fail",
        message=text,
        diagnosis=[text],
        notes=[text],
        unexercised=[text],
        details=f'{text}\n--- <img src=x> ---\n{text}\n  File "a<img src=x>", line 2, in g',
        waivers=[{"name": text, "tensors": [text], "covered_by": None}],
        blame={"mesh": mesh, "holders": [0, 1], "wrong": [1]},
        reproduce=f"parity run '```\n{text}'",
        first_divergence={"check": "gradient", "tensor": text, "step": 1, "layer": text},
        tensors=[tensor | figures | {"heat_map": heat_map}, tensor, tensor | {"layer": "b"}],
        plan=[weight],
        ratios={"gradient": nan, "update": inf},
        collectives={text: 1},
        drift=[0, nan, inf],
        seconds=nan,
    )
    jobs = [failed, _job(backend="../" + text, dtype=text, sensitivity={"loss": inf})]
    environment = {"commit": text, "versions": {text: text}, "odd": nan}
    return Results(results=jobs, problems=[text], environment=environment)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)  # a busy machine is no failure
    with sync_playwright() as playwright:
        named = os.environ.get("PARITY_CHROMIUM")
        names = [named] if named else ["chromium", "chromium-browser", "google-chrome"]
        path = next(filter(None, map(shutil.which, names)), playwright.chromium.executable_path)
        if not Path(path).exists():
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("no Chromium: put it on PATH, or name it in PARITY_CHROMIUM")
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def visit(tab):
    """Goes to a folder's index.html. Any console error or other request fails the test."""
    urls, trouble = [], []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: trouble.append(message.text),
        "request": lambda request: request.url.startswith(urls[-1]) or trouble.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def visit(folder, fragment="", width=1280, scheme="light"):
        urls.append((folder / "index.html").as_uri())
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(urls[-1] + fragment)
        return tab

    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not trouble


@pytest.fixture(autouse=True)
def _no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
