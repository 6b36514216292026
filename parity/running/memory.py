"""Refuses a model that could not be judged in this machine's memory."""

import psutil

from parity.errors import UsageError
from parity.jobs import Job

# The reference, the twin and the candidate, with their gradients. This is below the measured peak
# (docs/performance.md), so that nothing that would fit is refused.
_COPIES = 10


def refuse_if_too_large(job: Job, weight_bytes: int) -> None:
    needed, total = _COPIES * weight_bytes, psutil.virtual_memory().total
    if needed > total:
        raise UsageError(
            f"{job.case.id}: judging {weight_bytes / 2**30:.1f} GiB of weights needs at least "
            f"{needed / 2**30:.0f} GiB of memory, and this machine has {total / 2**30:.0f}; "
            "check a model with fewer layers"
        )
