"""The search itself.

It runs in a worker, since strategies live in case files, and its jobs in another: they may crash.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st

from parity.core.jobs import Case, Job
from parity.core.records import FAILING
from parity.core.results import Result
from parity.processes.parent import announce
from parity.session.executor import Executor
from parity.session.selection.targets import label


@dataclass
class Haul:
    results: dict[str, Result] = field(default_factory=dict)
    """By the id of the job as it was drawn."""
    smallest: Job | None = None
    shrunk: bool = True
    """False if the time for shrinking ran out."""


class _TimeIsUp(BaseException):
    """Hypothesis would take an ordinary exception for a failure."""


def hunt(jobs: Sequence[Job], seconds: float, examples: int, timeout: float) -> Haul:
    """`jobs` are each case's defaults at every point of the axes, simplest first."""
    with contextlib.closing(Executor(timeout)) as executor:
        return _hunt(jobs, seconds, examples, executor)


def _hunt(jobs: Sequence[Job], seconds: float, examples: int, executor: Executor) -> Haul:
    from parity.loop.loading import import_file  # the parent imports this module for `Haul`

    haul = Haul()
    by_case: dict[str, list[Job]] = {}
    for job in jobs:
        by_case.setdefault(job.case.id, []).append(job)
    modules = {each: import_file(Path(each)) for each in {job.case.source.location for job in jobs}}

    def configurations(points: list[Job]) -> st.SearchStrategy[Job]:
        source = points[0].case.source
        declared = getattr(getattr(modules[source.location], source.function), "parity_case", None)
        arguments = st.fixed_dictionaries(dict(declared.strategies) if declared else {})
        return st.builds(_with_arguments, st.sampled_from(points), arguments)

    executor.call(jobs[0].backend, int)  # starting the worker is no part of the budget
    deadline = time.monotonic() + seconds

    def attempt(job: Job) -> None:
        nonlocal deadline
        first = haul.smallest
        if first and first.case.source.function != job.case.source.function:
            return  # shrink the failure that was found, rather than wander to another
        if job.id not in haul.results:
            if time.monotonic() > deadline:
                haul.shrunk = first is None
                raise _TimeIsUp
            if (result := executor.run(job)) is None:
                return
            haul.results[job.id] = result
            announce(result)
        result = haul.results[job.id]
        if result.status in FAILING and (
            not first or haul.results[first.id].status == result.status
        ):
            if not first:
                deadline = time.monotonic() + max(seconds, 120)
            haul.smallest = job
            raise _Failed

    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        database=None,
        deadline=None,
        derandomize=False,
        max_examples=examples,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    drawn = st.one_of([configurations(points) for points in by_case.values()])
    with contextlib.suppress(_TimeIsUp, _Failed):
        hypothesis.seed(jobs[0].seed)(settings(hypothesis.given(drawn)(attempt)))()
    return haul


class _Failed(AssertionError):
    """Tells Hypothesis to shrink."""


def _with_arguments(job: Job, arguments: dict[str, Any]) -> Job:
    case: Case = job.case
    source = replace(case.source, arguments=arguments)
    return replace(job, case=replace(case, label=label(case.name, arguments), source=source))
