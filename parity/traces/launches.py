"""Finds out which rank of which run this process is, without talking to the others."""

import os
import time
from collections import Counter
from pathlib import Path

import psutil

from parity import frameworks
from parity.core.errors import UsageError
from parity.traces.files import Launch

_RUN_VARIABLES = ("PARITY_RUN_ID", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    # Only srun sets the second. A batch script has SLURM_NTASKS, yet is one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

_recordings: Counter[tuple[str, int]] = Counter()


def launch_of(path: Path, rank: int | None, world_size: int | None) -> Launch:
    joined = next(filter(None, (each.process() for each in frameworks.imported())), None)
    found_rank, found_size = joined or _from_environment() or (0, 1)
    if world_size is None:
        world_size = found_size
    if rank is None:
        rank = 0 if world_size == 1 else found_rank
    if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise UsageError(f"parity.record: there is no rank {rank!r} of world_size={world_size!r}")

    run = " ".join(os.environ.get(name, "") for name in _RUN_VARIABLES).strip()
    launch = Launch(rank=rank, world_size=world_size, run=run)
    if world_size > 1 and (joined or "TORCHELASTIC_RUN_ID" in os.environ):
        # Ranks that have met were all alive at once: none can finish before another starts.
        key = (os.path.abspath(path), world_size)
        started = psutil.Process().create_time()  # some containers put it in the future
        launch.started, launch.serial = started if started < time.time() else 0.0, _recordings[key]
        _recordings[key] += 1
    return launch


def _from_environment() -> tuple[int, int] | None:
    for names in _RANK_VARIABLES:
        rank, world_size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and world_size.isdecimal():
            return int(rank), int(world_size)
    return None
