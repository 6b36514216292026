"""Every command in the manual works.

Those in `sh` blocks are run, in their page's order, but for the ones in `ONLY_PARSED`. Those and
the ones within sentences, which are benchmarks or have a placeholder, are parsed by the real
command line. The tutorial's are run in test_docs.py.
"""

import configparser
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from manual import PAGES, ROOT, blocks, without_figures

from parity.cli import cli
from parity.report import read_results

PROGRAMS = ("parity", "pytest", "python", "tox", "make", "pip", "srun", "echo")
ONLY_PARSED = {
    r"make ": "it builds an environment, and runs these tests",
    r"srun ": "it needs a cluster",
    r"parity run hf://": "it needs a download",
    r"parity selftest": "it takes minutes; test_selftest.py runs it in parts",
}
PLACEHOLDERS = {"BACKEND": "torch", "NAME": "torch"}
RECIPE = ROOT / "docs" / "project.md"
SAVES_A_MODEL = """
import keras
layers = [keras.layers.Dense(32, "tanh", name="up"), keras.layers.Dense(8, name="down")]
keras.Sequential([keras.Input((16,)), *layers], name="mlp").save("model.keras")
"""


def in_blocks(page):
    code = "".join(code for language, code in blocks(page) if language == "sh")
    return [re.sub(r"\s+# .*", "", line) for line in code.replace("\\\n", "").splitlines() if line]


def in_sentences(page):
    """Not the name of a command or of a flag, as in `parity run` or `parity run --mesh`."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    spans = (" ".join(each.split()) for each in re.findall(r"`([^`]+)`", prose))
    found = (each for each in spans if each.partition(" ")[0] in PROGRAMS and " " in each)
    return [each for each in found if not re.fullmatch(r"parity \w+( --[\w-]*)?", each)]


def to_run(page):
    return [c for c in in_blocks(page) if not any(re.match(each, c) for each in ONLY_PARSED)]


def parse(command):
    words = [PLACEHOLDERS.get(each, each) for each in shlex.split(command.partition(" | ")[0])]
    match words:
        case ["srun", *rest]:
            parse(shlex.join(rest))
        case ["parity", name, *rest] if "--help" not in rest:
            cli.commands[name].make_context(name, rest)
        case ["python", file, *rest] if "/" in file:
            source = (ROOT / file).read_text()
            assert all(f'"{each}"' in source for each in rest if each.startswith("--")), command
        case ["pytest", *rest]:
            assert all((ROOT / each).exists() for each in rest if each.startswith("tests/"))
        case ["make", *rest]:
            subprocess.run(["make", "--dry-run", *rest], cwd=ROOT, check=True, capture_output=True)
        case ["tox", "-e", name]:
            assert f"[testenv:{name}]" in (ROOT / "tox.ini").read_text()
        case ["pip", "install", package]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = re.findall(r"\w+", package.partition("[")[2])
            assert set(extras) <= set(project["optional-dependencies"])
        case _:  # the reader's own
            assert words[0] in ("python", "echo", "git") or "--help" in words, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(page):
    for command in [*in_blocks(page), *in_sentences(page)]:
        parse(command)
    unmarked = [code for language, code in blocks(page) if not language]
    assert not [each for each in unmarked if each.partition(" ")[0] in PROGRAMS], "mark it as sh"


def run(command, folder, status=0, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, **variables}
    env.pop("GITHUB_STEP_SUMMARY", None)
    done = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def give_scripts(folder):
    """The reader's train.py is the example, in which --tp needs no other flag."""
    script = (ROOT / "examples" / "script_training.py").read_text()
    (folder / "train.py").write_text(script.replace("mesh, args.fsdp", "mesh, args.tp > 1"))
    shutil.copy(ROOT / "tests" / "docs_files" / "train_jax.py", folder)
    (folder / "cache").mkdir()


def give_two_commits(folder):
    """The environments are this one under two more names."""
    give_scripts(folder)
    case = next(code for kind, code in blocks(ROOT / "docs" / "other-runs.md") if kind == "python")
    (folder / "test_launches.py").write_text(case)
    commit = "git -c user.name=parity -c user.email=parity@localhost commit --allow-empty -m"
    run(f"git init && git add train.py && {commit} first && {commit} second", folder)
    for name in ("old-venv", ".venv"):
        (folder / name).symlink_to(sys.prefix)


def give_cases(folder):
    case = next(code for kind, code in blocks(ROOT / "docs" / "cases.md") if kind == "python")
    (folder / "my_cases.py").write_text(case)
    run("parity run my_cases.py --backend torch", folder)


def give_a_model(folder):
    run(shlex.join(["python", "-c", SAVES_A_MODEL]), folder, KERAS_BACKEND="torch")


def give_traces(folder):
    script = ROOT / "examples" / "record_torch.py"
    run(f"python {script} reference.safetensors", folder)
    run(f"torchrun --standalone --nproc-per-node 2 {script} sharded.safetensors", folder)


def give_results(folder):
    for name in ("reports/jax", "reports/torch", "main"):
        (folder / name).mkdir(parents=True)
        shutil.copy(ROOT / "tests" / "released" / "0.1.0" / "results.json", folder / name)


def page(name, give, *marks):
    return pytest.param(ROOT / "docs" / name, give, id=name, marks=marks)


SLOW = pytest.mark.slow, pytest.mark.needs("jax", "optax", "tensorflow", "torch")
RUN_AS_A_PAGE = [
    page("reports.md", give_results),
    page("functions.md", give_traces, pytest.mark.needs("torch")),
    page("scripts.md", give_scripts, *SLOW),
    page("script-data.md", give_scripts, *SLOW),
    page("other-runs.md", give_two_commits, *SLOW),
    page("files.md", give_scripts, *SLOW),
    page("running.md", give_cases, *SLOW),
    page("engines.md", give_a_model, *SLOW),
]
WITH_TESTS_OF_THEIR_OWN = {"README.md", "project.md"}


def test_every_page_with_commands_is_run():
    known = {each.id for each in RUN_AS_A_PAGE} | WITH_TESTS_OF_THEIR_OWN
    assert {each.name for each in PAGES if to_run(each)} == known


@pytest.mark.parametrize(("page", "give"), RUN_AS_A_PAGE)
def test_a_pages_commands_succeed(page, give, tmp_path):
    give(tmp_path)
    for command in to_run(page):
        run(command, tmp_path)


@pytest.mark.needs("torch")
def test_the_readmes_first_screen_is_what_its_command_prints(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (_, command), (_, shown) = blocks(ROOT / "README.md")[:2]
    printed = run(command, tmp_path, status=1)
    for part in shown.split("\n\n"):
        assert without_figures(part) in without_figures(printed), printed
    assert re.search(r"script_training.py:\d+", shown)[0] in printed


@pytest.mark.slow
@pytest.mark.needs("jax", "tensorflow", "torch")
def test_the_readmes_other_commands_succeed(tmp_path):
    case = next(code for kind, code in blocks(ROOT / "README.md") if kind == "python")
    (tmp_path / "my_cases.py").write_text(case)
    give_a_model(tmp_path)
    run(next(c for c in to_run(ROOT / "docs" / "engines.md") if c.startswith("echo")), tmp_path)
    for command in to_run(ROOT / "README.md")[1:]:
        run(command, tmp_path)


@pytest.fixture
def project(tmp_path):
    """The recipe's files, each of which has its path in its first line."""
    for language, code in blocks(RECIPE):
        if language != "sh":
            file = tmp_path / code.splitlines()[0].removeprefix("# ")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)
    return tmp_path


def tox_command(project, section, name="", arguments=""):
    (config := configparser.ConfigParser()).read(project / "tox.ini")
    return config[f"testenv:{section}"]["commands"].format(env_name=name, posargs=arguments)


@pytest.mark.needs("torch")
def test_the_recipes_cases_pass(project):
    run(to_run(RECIPE)[0], project)
    jobs = read_results(project / "reports").results
    assert [(job.op, job.status) for job in jobs] == [("GatedMLP", "pass")] * 2


def test_the_recipes_workflow_names_environments_that_tox_finds(project):
    workflow = yaml.safe_load((project / ".github" / "workflows" / "parity.yml").read_text())
    lines = "\n".join(step.get("run", "") for step in workflow["jobs"]["parity"]["steps"])
    subprocess.run(["sh", "-n"], input=lines, text=True, check=True)
    named = ",".join(re.findall(r"tox run -e (\S+)", lines)).split(",")
    assert set(named) == set(run("tox list --no-desc", project).split())


@pytest.mark.slow
@pytest.mark.needs("jax", "torch")
def test_the_recipe_finds_a_vanished_job_against_its_baseline(project):
    """tox's commands run in this environment, since its own would need a download."""
    give_scripts(project)
    for command in to_run(RECIPE)[1:]:
        run(command, project)
    for backend in ("jax", "torch"):
        run(tox_command(project, "{jax,torch}", backend), project)
    run(tox_command(project, "report"), project)
    run("mkdir -p baseline && cp reports/results.json baseline/", project)
    compare = tox_command(project, "report", arguments="--baseline baseline/results.json")
    run(compare, project)
    cases = project / "checks" / "layers.py"
    cases.write_text(cases.read_text().replace('{"hidden": 13}', '{"hidden": 15}'))
    run(tox_command(project, "{jax,torch}", "torch"), project)
    assert "vanished" in run(compare, project, status=1).lower()
