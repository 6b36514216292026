"""How many executors this machine can keep busy."""

import os

import psutil

_BYTES_PER_EXECUTOR = 2.5 * 2**30  # a worker and four ranks


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def affordable_executors() -> int:
    return max(1, min(cores(), int(psutil.virtual_memory().available / _BYTES_PER_EXECUTOR)))
