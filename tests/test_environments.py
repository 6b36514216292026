"""Other people's machines, containers, projects and releases."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.core import devices
from parity.core.errors import UsageError, summary_of
from parity.core.jobs import Case, Job, Source
from parity.processes import capacity
from parity.session.executor import Executor
from parity.traces.launches import launch_of

PAIR = """
import numpy as np, parity

@parity.case(backend="BACKEND")
def doubling():
    return parity.Pair({"x": np.full(3, 0.5, "float32")}, *[lambda t, *_: {"y": t["x"] * 2}] * 2)
"""


def job_of(function, backend="torch", **axes):
    source = Source("function", __file__, function.__name__)
    return Job(Case("", "case", "case", "case", source), backend, **axes)


def pytest_in(folder, *words):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *words]
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def doubling():
    return parity.Pair({"x": np.full(3, 0.5, "float32")}, *[lambda t, *_: {"y": t["x"] * 2}] * 2)


def lowers_the_precision():
    import torch

    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    return doubling()


def finds_the_precision_as_it_was():
    import torch

    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["KERAS_TORCH_DEVICE"]) == ("", "cpu")
    return doubling()


@pytest.mark.needs("torch")
def test_a_job_gets_the_cpu_and_its_own_precision_whatever_came_before(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "mps")
    with contextlib.closing(Executor()) as executor:
        for case in (lowers_the_precision, finds_the_precision_as_it_was):
            result = executor.run(job_of(case))
            assert (result.status, result.device) == ("pass", "cpu"), result.details


@pytest.mark.needs("torch")
def test_cuda_is_refused_without_a_gpu_for_each_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with contextlib.closing(Executor()) as executor:
        for tf32 in (False, True):
            result = executor.run(job_of(doubling, device="cuda", tf32=tf32))
            assert (result.status, result.device, result.tf32) == ("error", "cuda", tf32)
            assert "torch sees 0 GPUs" in result.message
            assert ("--tf32" in result.reproduce, "--device cuda" in result.reproduce) == (
                tf32,
                True,
            )
            allowed = "[b.allow_tf32 for b in (torch.backends.cuda.matmul, torch.backends.cudnn)]"
            source = allowed.replace("torch", "__import__('torch')")
            assert executor.call("torch", eval, source) == [tf32, tf32]


def test_one_gpu_is_too_few_for_two_ranks(monkeypatch):
    from parity.core.errors import CaseError
    from parity.loop import job

    monkeypatch.setattr(
        job.frameworks, "this_process", lambda: types.SimpleNamespace(gpus=lambda: 1)
    )
    job._require_devices(job_of(doubling, device="cuda"), 1)
    with pytest.raises(CaseError, match="sees 1 GPU,"):
        job._require_devices(job_of(doubling, device="cuda"), 2)


def test_a_gpu_is_never_preallocated_and_tf32_needs_one():
    chosen = devices.environment("cuda")
    assert chosen["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert chosen["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert "CUDA_VISIBLE_DEVICES" not in chosen
    with pytest.raises(UsageError, match="TF32"):
        parity.check(doubling, tf32=True)


GIB = 2**30
V1_CPU = {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("own", "files", "cpus", "gib", "executors"),
    [
        (None, {}, 16, 100, 16),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, 100, 16),
        ("0::/", {"cpu.max": "250000 100000", "memory.high": 50 * GIB}, 3, 50, 3),
        ("0::/", {"cpu.max": "6400000 100000", "memory.max": GIB}, 16, 1, 1),
        ("0::/job/step", {"job/memory.max": 8 * GIB, "job/step/memory.max": "max"}, 16, 8, 3),
        ("0::/job/step", {"job/step/cpu.max": "50000 100000"}, 1, 100, 1),
        ("3:cpu,cpuacct:/docker/unseen\n0::/", V1_CPU, 2, 100, 2),
        ("3:cpu:/", V1_CPU | {"cpu/cpu.cfs_quota_us": "-1"}, 16, 100, 16),
        ("4:memory:/job\n3:cpu:/", {"memory/job/memory.limit_in_bytes": 8 * GIB}, 16, 8, 3),
        ("4:memory:/\n3:pids:/job", {"memory/job/memory.limit_in_bytes": 8 * GIB}, 16, 100, 16),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, own, files, cpus, gib, executors):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(capacity, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)
    memory = types.SimpleNamespace(total=100 * GIB, available=90 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    assert (capacity.cpu_limit(), capacity.memory_limit()) == (cpus, gib * GIB)
    assert capacity.affordable_executors() == executors


@pytest.mark.parametrize(
    ("has_case", "asked", "count"), [(False, 9, 9), (True, 9, 3), (True, 2, 2)]
)
def test_only_a_project_with_cases_gets_fewer_workers(
    tmp_path, monkeypatch, has_case, asked, count
):
    import pytest_parity

    (tmp_path / "checks.py").write_text(PAIR if has_case else "def test_it(): pass")
    monkeypatch.setattr(capacity, "affordable_executors", lambda: 3)
    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    config = types.SimpleNamespace(
        args=["."], invocation_params=types.SimpleNamespace(dir=tmp_path)
    )
    next(hook := pytest_parity.pytest_xdist_auto_num_workers(config))
    with pytest.raises(StopIteration) as stopped:
        hook.send(asked)
    assert stopped.value.value == count


def test_a_project_may_have_a_parity_module_of_its_own(tmp_path):
    (tmp_path / "parity.py").write_text("def case(n): return 'odd' if n % 2 else 'even'")
    (tmp_path / "test_it.py").write_text(
        "import parity\nTHREE = parity.case(3)\ndef test_it(): assert THREE == 'odd'"
    )
    done = pytest_in(tmp_path)
    assert "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.needs("torch")
def test_a_case_file_may_import_from_its_package_or_skip_itself(tmp_path):
    (package := tmp_path / "models" / "checks").mkdir(parents=True)
    (package.parent / "__init__.py").write_text("WIDTH = 3")
    (package / "__init__.py").touch()
    pair = PAIR.replace("BACKEND", "torch")
    (package / "near.py").write_text("from .. import WIDTH" + pair.replace("(3,", "(WIDTH,"))
    (package / "far.py").write_text(f"import pytest\npytest.importorskip('nowhere'){pair}")
    done = pytest_in(tmp_path, "--parity-backend", "torch", "-rs")
    assert "1 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
    assert "nowhere" in done.stdout


@pytest.mark.needs("torch")
@pytest.mark.parametrize("line", ["from json import _gone", "import json; json._gone"])
def test_a_private_name_that_has_moved_gives_one_line(monkeypatch, line):
    file = Path(parity.__file__).parent / "frameworks" / "torch" / "private.py"
    with pytest.raises((ImportError, AttributeError)) as raised:
        exec(compile(line, str(file), "exec"), {})
    assert "lacks a private name" not in summary_of(raised.value)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.0")
    summary = summary_of(raised.value)
    assert summary.startswith("torch 9.0 lacks a private name")
    assert "_gone" in summary and "pip install 'torch<" in summary


def test_sruns_tasks_know_their_ranks_and_a_batch_script_is_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "2")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert launch_of(tmp_path, None, None).world_size == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    found = launch_of(tmp_path, None, None)
    assert (found.rank, found.world_size) == (2, 4)
