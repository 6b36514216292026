"""What this machine, or the container in it, has room for. The imports are slow, so they wait."""

import psutil

_BYTES_PER_EXECUTOR = 2.5 * 2**30  # a worker and four ranks


def memory_limit() -> int:
    from distributed import system

    return system.memory_limit()


def affordable_executors() -> int:
    from dask import system

    memory = min(psutil.virtual_memory().available, memory_limit())
    return max(1, min(system.cpu_count(), int(memory / _BYTES_PER_EXECUTOR)))
