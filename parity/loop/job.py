"""The one function that runs a job, for the command line, pytest and `check` alike."""

import importlib.util

from parity import frameworks
from parity.core.errors import CaseError, Skip
from parity.core.jobs import Job
from parity.core.results import Result
from parity.core.sides import StartOver
from parity.loop import steps
from parity.loop.loading import build_subject
from parity.processes import hygiene
from parity.processes.parent import announce


def run_job(job: Job, caller: hygiene.Context) -> Result | None:
    """None if the subject turns out to be one to which the job's axes don't apply."""
    hygiene.begin(caller)
    try:
        for package in job.case.options.needs:
            if not importlib.util.find_spec(package):
                raise Skip(f"{package} is not installed")
        _require_devices(job, 1)
        subject = build_subject(job)
        if not (settled := subject.settle(job)):
            return None
        announce(settled)
        _require_devices(job, settled.world_size)
        try:
            return steps.run(settled, subject.experiment(settled))
        except StartOver as again:
            experiment = again.experiment
        return steps.run(settled, experiment())
    finally:
        hygiene.end()


def _require_devices(job: Job, count: int) -> None:
    """Ranks that shared a device would exchange nothing."""
    if job.device == "cuda" and (found := frameworks.this_process().gpus()) < count:
        raise CaseError(
            f"{job.backend} sees {found} GPU{'s' * (found != 1)}, and the job needs one for each "
            "rank: leave out --device cuda to run it on the CPU"
        )
