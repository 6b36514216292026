"""The pytest plugin: one test per job of each `@parity.case`, and the reports at the end.

Every pytest run in the environment loads this file, so it imports the rest only when it is needed.
"""

import os
from pathlib import Path
from typing import Any

import pytest

from parity.session.selection.discovery import declares_cases, declares_tests

_OPTIONS = {
    "backend": "comma list; default: all installed",
    "engine": "comma list; default: tensor-parallel",
    "world-size": "comma list; default: 2",
    "dtype": "comma list; default: float32",
    "optimizer": "comma list; default: sgd",
    "mode": "comma list; default: auto",
    "known-failures": "a TOML file of expected failures",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("parity", "numerical parity: as the options of `parity run`").addoption
    for name, text in _OPTIONS.items():
        add(f"--parity-{name}", help=text)
    add("--parity-mesh", action="append", default=[], help="such as data=2,model=2; repeatable")
    add("--parity-profile", default="quick", help="quick or full")
    add("--parity-steps", type=int, default=2, help="default: 2")
    add("--parity-accumulate", type=int, default=1, help="micro-batches a step; default: 1")
    add("--parity-seed", type=int, default=0, help="default: 0")
    add("--parity-timeout", type=float, default=300.0, help="seconds a job; default: 300")
    add("--parity-out", default="reports", help="where the reports go; default: reports")
    add("--parity-strict", action="store_true", help="fail on inconclusive and skip too")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity: a job of a @parity.case")
    if not hasattr(config, "workerinput"):
        from parity.pytest_plugin.reporting import Reporter

        config.pluginmanager.register(Reporter(config), "parity-reporter")


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers() -> int | None:
    """Fewer than xdist would start, where memory is short."""
    from parity.processes.capacity import affordable_executors, cores

    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    return count if (count := affordable_executors()) < cores() else None


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Any:
    collectors = yield
    private = file_path.name.startswith("_") or file_path.name == "conftest.py"
    if file_path.suffix != ".py" or private or not declares_cases(file_path):
        return collectors
    from parity.pytest_plugin.items import CaseFile

    # pytest would import the file, and a framework with it, only to find no test there.
    if not declares_tests(file_path):
        collectors = [each for each in collectors if not isinstance(each, pytest.Module)]
    return [*collectors, CaseFile.from_parent(parent, path=file_path)]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Jobs go last, by backend, so that a worker stays warm."""
    items.sort(key=lambda item: getattr(getattr(item, "parity_job", None), "backend", ""))


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
    return item.parity_report(call) if hasattr(item, "parity_report") else None
