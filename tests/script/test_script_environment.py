"""A script's environment needs nothing but its framework."""

import ast
import importlib.metadata
import json
import os
import shlex
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from parity.subjects.script import site
from parity.subjects.script.recording import open_recording

HERE = Path(__file__).parent
ALL_OF_THE_PROBE = """
import importlib, json, pathlib, sys, sitecustomize
sys.meta_path.insert(0, sitecustomize._OwnPackage())
root = pathlib.Path(sitecustomize._ROOT)
for file in pathlib.Path(sys.argv[1]).rglob("*.py"):
    parts = file.relative_to(root).with_suffix("").parts
    importlib.import_module(".".join([sitecustomize.PACKAGE, *parts]).removesuffix(".__init__"))
for name in ("dtensors", "fsdp_private"):
    importlib.import_module(f"{sitecustomize.PACKAGE}.frameworks.torch.{name}")
own = (module for name, module in sys.modules.items() if name.startswith(sitecustomize.PACKAGE))
print(json.dumps([each.__file__ for each in own]))
"""


def python_with_only(folder, *names):
    """An environment of links to these distributions, and to what they require."""
    venv.create(folder, symlinks=True)
    (packages,), waiting = folder.glob("lib/*/site-packages"), list(names)
    for name in waiting:
        found = importlib.metadata.distribution(name)
        for top in {each.parts[0] for each in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
        required = map(Requirement, found.requires or ())
        wanted = (r.name for r in required if not r.marker or r.marker.evaluate({"extra": ""}))
        waiting += [each for each in wanted if each not in waiting]
    return str(folder / "bin" / "python")


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    return python_with_only(tmp_path_factory.mktemp("torch"), "torch")


@pytest.fixture(scope="module")
def port():
    """Every run of the candidate uses the same."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@pytest.fixture(autouse=True)
def no_path_to_us(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.mark.needs("torch")
def test_the_torch_probe_needs_only_torch_and_python_3_10(with_torch, tmp_path):
    def run(*words):
        env = os.environ | {"PYTHONPATH": str(Path(site.__file__).parent)}
        return subprocess.run([with_torch, *words], cwd=tmp_path, env=env, capture_output=True)

    for name in ("numpy", "pydantic", "ml_dtypes", "psutil", "packaging", "parity"):
        assert b"ModuleNotFoundError" in run("-c", f"import {name}").stderr
    done = run("-c", ALL_OF_THE_PROBE, str(Path(site.__file__).parents[1] / "probe" / "torch"))
    assert not done.returncode, done.stderr.decode()
    for file in json.loads(done.stdout):
        ast.parse(Path(file).read_text(), file, feature_version=(3, 10))


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("fault", "check"), [("", None), ("sum!", "gradient")])
def test_a_script_with_only_torch_and_a_parity_of_its_own_is_judged(
    judge, with_torch, port, fault, check
):
    Path("form.txt").write_text(f"torch accumulate! {fault}")
    Path("parity.py").write_text("ODD = 1")
    Path("train.py").write_text(
        "import parity, runpy, sys, torch\n"
        "from parity import ODD\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    command = f"{shlex.quote(with_torch)} train.py {{here}}/looping.py"
    result = judge(command, f"{command} {port}")
    assert result.status == ("fail" if fault else "pass"), result
    assert (result.first_divergence and result.first_divergence.check) == check


@pytest.mark.needs("jax")
def test_the_keras_probe_needs_only_keras_and_its_backend(tmp_path):
    python = python_with_only(tmp_path / "venv", "keras", "jax", "scipy")
    record = [sys.executable, "-m", "parity", "script", "--record", tmp_path / "recorded", "--"]
    script = [python, HERE / "keras_training.py", "jax"]
    subprocess.run([*record, *script], cwd=HERE.parents[1], check=True)
    (rank,) = open_recording(tmp_path / "recorded")
    assert rank.tensors("gradient", 2)


def test_a_release_that_is_too_old_is_named_in_one_line(judge, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.1.0+cpu'\nmanual_seed = int")
    command = f"PYTHONPATH={shlex.quote(str(tmp_path))} {{python}} -c 'import torch'"
    result = judge(command, command)
    assert result.status == "crash"
    assert "parity needs torch 2.4 or later" in result.message and "has 2.1.0" in result.message


@pytest.mark.slow
@pytest.mark.needs("jax", "optax")
def test_the_jax_probe_needs_only_jax_and_optax(tmp_path):
    python, job = python_with_only(tmp_path / "venv", "optax"), tmp_path / "job.json"
    job.write_text(json.dumps({"case": "pmap", "fault": "none", "seed": 0}))
    record = [sys.executable, "-m", "parity", "script", "--record", tmp_path / "recorded", "--"]
    script = [python, HERE.parents[1] / "parity" / "selftest" / "jax_train.py", job]
    subprocess.run([*record, *script], cwd=HERE.parents[1], check=True)
    (rank,) = open_recording(tmp_path / "recorded")
    assert rank.tensors("gradient", 2)
