"""Refuses a model that could not be judged in this machine's memory."""

import psutil

from parity.core.errors import UsageError
from parity.core.jobs import Job
from parity.processes.capacity import memory_limit

# The least that a job holds at once, so that nothing that would fit is refused: the candidate,
# and the float64 twin with room for its results.
_COPIES = 4
_FITS_ANY_CONTAINER = 2**26  # so a small job is spared the slow import that reads the limit


def refuse_if_too_large(job: Job, weight_bytes: int) -> None:
    """Ask before anything is copied or run. Only trainable weights count."""
    needed = _COPIES * weight_bytes
    total = memory_limit() if needed > _FITS_ANY_CONTAINER else psutil.virtual_memory().total
    if needed > total:
        raise UsageError(
            f"{job.case.id}: judging {weight_bytes / 2**30:.1f} GiB of weights needs at least "
            f"{needed / 2**30:.0f} GiB of memory, and this machine has {total / 2**30:.0f}; "
            "check a model with fewer layers"
        )
