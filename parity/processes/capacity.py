"""What this machine, or the container in it, has room for."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_BYTES_PER_EXECUTOR = 2.5 * 2**30  # a worker and four ranks
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):  # v2, v2, v1
            limits += _numbers(folder / name)
    return min(limits)


def cpu_limit() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        v1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or v1:
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def affordable_executors() -> int:
    memory = min(psutil.virtual_memory().available, memory_limit())
    return max(1, min(cpu_limit(), int(memory / _BYTES_PER_EXECUTOR)))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, whose limits all apply.

    A container may see its own cgroup at the top, and nothing under the path that is listed.
    """
    with contextlib.suppress(OSError):  # only Linux has them
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            top = _CGROUPS / controller if controllers else _CGROUPS  # v2 has one tree for all
            own = Path(path.lstrip("/"))
            yield from (top / each for each in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """Empty if there is no such file, or if it says "max", which is no limit."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
