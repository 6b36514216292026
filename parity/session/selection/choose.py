"""Which jobs a run consists of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from parity.core.axes import one_of
from parity.core.errors import UsageError
from parity.core.jobs import Case, Job
from parity.session.executor import Executor
from parity.session.known_failures import KnownFailure, read_known_failures
from parity.session.selection.expand import catalogue_jobs, jobs_for, matching
from parity.session.selection.project import project_at
from parity.session.selection.settings import Settings
from parity.session.selection.targets import CATALOGUE, cases_of


@dataclass(frozen=True)
class Request:
    targets: Sequence[str]
    settings: Settings
    keyword: str | None = None
    label: str | None = None
    known_failures: Path | None = None
    safe_mode: bool = True


@dataclass(frozen=True)
class Selection:
    cases: list[Case]
    """All that the targets hold."""
    jobs: list[Job]
    known: list[KnownFailure]
    whole: bool
    """Whether every known failure should have met its case."""
    left_out: list[str]
    """The ids of the jobs that `-k` or `--case` has left out."""


def choose(request: Request, executor: Executor, say: Callable[[str], None]) -> Selection:
    settings, project = request.settings, project_at(Path.cwd())
    targets = request.targets or project.targets
    known_file = request.known_failures or project.known_failures
    known = read_known_failures(known_file) if known_file else []
    backend = settings.first_backend
    if not request.targets:
        say(
            f"No target given: running those in {project.file}."
            if targets
            else f"No target given: running the built-in catalogue ({settings.profile} profile)."
        )
    cases = cases_of(targets or [str(CATALOGUE)], executor, backend, request.safe_mode)
    if not known_file and any(in_catalogue(Path(case.source.location)) for case in cases):
        known = catalogue_failures()

    jobs = everything = jobs_for(cases, settings) if targets else catalogue_jobs(cases, settings)
    if request.label:
        labels = {name: case for case in cases for name in (case.id, case.label)}
        jobs = jobs_for([labels[one_of("case", request.label, labels)]], settings)
    if not jobs:
        raise UsageError("there is no job to run: no case can run on these backends and engines")
    if request.keyword and not (jobs := matching(jobs, request.keyword)):
        raise UsageError(f"-k {request.keyword!r} matches no job")
    # A file that came with the project or the catalogue is about all of it.
    whole = bool(request.known_failures or not request.targets)
    left_out = sorted({job.id for job in everything} - {job.id for job in jobs})
    return Selection(cases, jobs, known, whole and not (request.keyword or request.label), left_out)


def in_catalogue(path: Path) -> bool:
    return path.resolve().parent == CATALOGUE


def catalogue_failures() -> list[KnownFailure]:
    return read_known_failures(CATALOGUE / "known-failures.toml")
