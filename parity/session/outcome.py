"""What a whole run comes to: its environment, and its exit status."""

import contextlib
import datetime
import importlib.metadata
import platform
import subprocess
from typing import Any

from parity.core.axes import BACKENDS
from parity.core.records import FAILING
from parity.core.results import Results


def exit_status(results: Results, strict: bool = False) -> int:
    statuses = {result.status for result in results.results}
    if results.problems or statuses & FAILING or (strict and statuses & {"inconclusive", "skip"}):
        return 1
    return 0 if statuses & {"pass", "known-failure"} else 2


def environment() -> dict[str, Any]:
    versions = {}
    for package in ("keras-parity", "keras", *BACKENDS, "keras-hub", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    found: dict[str, Any] = {
        "versions": versions,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
        found["commit"] = done.stdout.strip()
    return found
