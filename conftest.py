"""Runs the tests that need a framework in warm workers, since a process has one Keras backend.

A test marked `on_backends` runs once per installed backend, or per backend that the mark names, in
that backend's worker. It imports Keras inside the function. Its arguments must be picklable, and
may include `backend`.
"""

import importlib.util
import inspect
from pathlib import Path

import pytest

from parity.core.axes import BACKENDS, installed_backends
from parity.processes.worker import Worker, WorkerError

pytest_plugins = ["pytester"]
_SLOW_ON_MANY_RANKS = ("blocks.py", "founding.py")
_SLOW_OFF_TORCH = {
    "blocks.py": ("llama", "resnet"),
    "convolutions.py": ("conv2d", "conv2d_transpose", "depthwise_conv2d", "separable_conv2d"),
    "derivatives.py": ("rms_norm", "tanh_gelu", "iterated_update"),
    "founding.py": ("two_layer_mlp", "dense", "einsum_dense", "multi_head_attention", "embedding"),
    "hub_backbones.py": ("llama3",),
    "optimizers.py": ("sgd", "adam", "adafactor", "lamb", "muon", "loss_scale", "multi_optimizer"),
    "recurrent.py": ("gru", "lstm", "time_distributed"),
}
"""But for these cases. The others spend long compiling their near relatives."""
_workers = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "on_backends(*names): run in each backend's worker")
    config.addinivalue_line("markers", "needs(*names): only where these packages are installed")
    config.addinivalue_line("markers", "slow: left to `make test-all` and `tox -e slow`")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        job = getattr(item, "parity_job", None)
        if job and job.world_size > 2 and item.path.name in _SLOW_ON_MANY_RANKS:
            item.add_marker("slow")
        kept = _SLOW_OFF_TORCH.get(item.path.name)
        if job and kept and job.backend != "torch" and job.case.name not in kept:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _no_step_summary(monkeypatch):
    """Many tests make a run fail on purpose, and those don't belong in CI's summary."""
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("on_backends"):
        if "backend" not in metafunc.fixturenames:
            metafunc.fixturenames.append("backend")
        names = [name for name in mark.args or BACKENDS if name in installed_backends()]
        metafunc.parametrize("backend", names)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for name in mark.args:
            if not importlib.util.find_spec(name):
                pytest.skip(f"{name} is not installed")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("on_backends"):
        return None

    def run(path, name, arguments):
        import runpy
        import sys

        import keras

        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        if (folder := str(Path(path).parent)) not in sys.path:
            sys.path.append(folder)  # for the helper modules beside the test
        runpy.run_path(path)[name](**arguments)

    backend = pyfuncitem.callspec.params["backend"]
    if backend not in _workers or not _workers[backend].alive:
        _workers[backend] = Worker(backend)
    wanted = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in wanted}
    try:
        _workers[backend].call(
            run, str(pyfuncitem.path), pyfuncitem.originalname, arguments, timeout=600
        )
    except WorkerError as error:
        failure = str(error)
    else:
        return True
    pytest.fail(failure, pytrace=False)


def pytest_sessionfinish():
    for worker in _workers.values():
        worker.stop()
