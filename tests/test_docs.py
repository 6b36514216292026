"""The manual is true: its links lead somewhere, its commands exist, and the tutorial runs."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from manual import PAGES, ROOT, blocks, without_figures

from parity.cli import cli

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    folders = ("parity", "pytest_parity", "tensor_parallel_keras", "benchmarks", "cases")
    files = (each for name in folders for each in (ROOT / name).rglob("*.*"))
    texts = (each.read_text() for each in files if each.suffix in (".py", ".js", ".html", ".toml"))
    for name, anchor in {
        m for text in texts for m in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", text)
    }:
        assert (ROOT / name).exists() and anchor in {"", *anchors(ROOT / name)}, name


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("| Your question |")[2]
    assert set(re.findall(r"docs/([\w-]+\.md)", index)) == {p.name for p in ROOT.glob("docs/*.md")}


@each_page
def test_code_parses_and_commands_have_their_flags(page):
    for language, code in blocks(page):
        if language == "python":
            ast.parse(code)
    text = page.read_text().replace("\\\n", " ")
    for name, rest in re.findall(r"(?:^|\$ |`)parity (\w+) ([^`\n#]*)", text, re.MULTILINE):
        if command := cli.commands.get(name):
            own = re.sub(r'"[^"]*"|(^| )-- .*', "", rest)
            flags = {"--help", *(flag for each in command.params for flag in each.opts)}
            assert set(re.findall(r"(?<!\S)--[\w-]+", own)) <= flags, f"parity {name} {rest}"


@pytest.mark.on_backends("torch")
def test_the_readmes_code_runs():
    import numpy as np

    case, engine = (code for language, code in blocks(ROOT / "README.md") if language == "python")
    names = {"x": np.ones((4, 64), "float32"), "y": np.ones((4, 8), "float32")}
    exec(case, names)
    names["model"] = names["mlp"]()
    exec(engine, names)
    assert int(names["tp"].optimizer.iterations.numpy()) == 1
    assert any(each.state == "split" for each in names["tp"].plan.placements)


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    assert (ROOT / "docs" / "api.md").read_text() == page, "run python docs/make_api.py"


@pytest.mark.needs("torch")
def test_the_tutorial_runs_as_written_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    (work := tmp_path / "work").mkdir()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env, script, statuses = {**os.environ, "PYTHONPATH": str(site), "PATH": path}, "", []
    for language, code in blocks(ROOT / "docs" / "tutorial.md"):
        lines = code.splitlines(keepends=True)
        if language == "python":
            script = code
        elif language == "diff":
            old, new = ("".join(n[1:] for n in lines if n[0] in sign) for sign in (" -", " +"))
            assert old in script
            script = script.replace(old, new)
        else:
            (work / "train.py").write_text(script)
            command = shlex.split(lines[0].removeprefix("$ "))
            done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)
            statuses.append(done.returncode)
            assert without_figures("".join(lines[1:])) in without_figures(done.stdout), done.stdout
    assert statuses == [1, 1, 0]
