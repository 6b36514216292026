"""The job of a `parity.Script`. It has a worker to itself, which imports no framework."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from parity.core.credentials.hiding import Credentials
from parity.core.errors import CaseError, Skip, UsageError
from parity.core.jobs import Job
from parity.core.results import Result
from parity.loop.loading import load
from parity.processes.hygiene import Context
from parity.processes.parent import announce, clock_ended, spoil
from parity.subjects import Script
from parity.subjects.script.job import run_scripts


def as_the_caller(caller: Context, function: Callable[..., Any], *args: object) -> Any:
    """A command must see the user's environment, with nothing that is set for workers."""
    spoil()
    os.chdir(caller.folder)
    sys.path[:] = dict.fromkeys([*sys.path, *caller.path, caller.folder])
    os.environ.clear()
    os.environ.update(caller.environment)
    return function(*args)


def run_script_job(job: Job, timeout: float) -> Result:
    for package in job.case.options.needs:
        if not importlib.util.find_spec(package):
            raise Skip(f"{package} is not installed")
    if not isinstance(script := load(job.case.source), Script):
        raise CaseError(f"{job.case.name} gave {type(script).__name__}, and not a parity.Script")
    request = script.request_in(job, timeout)
    clock_ended()  # each run of a command has its own timeout
    try:
        (result,) = run_scripts([request], progress=announce)
    except UsageError as error:  # it may quote a command, and here it goes into the reports
        raise UsageError(Credentials(script.texts).in_text(str(error))) from None
    if not job.case.source.location:
        return result
    names = {"id": job.id, "op": job.case.op, "case": job.case.name}
    if request.layout and not request.layout_file:  # no flag of `parity script` can say that
        names["reproduce"] = job.command()
    return result.model_copy(update=names)
