"""Case files and their jobs, as pytest's collectors and tests."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from parity.core.errors import UsageError
from parity.core.jobs import Case, Job
from parity.core.records import FAILING
from parity.core.results import Result
from parity.report.ownership import check_folder
from parity.session import known_failures
from parity.session.executor import Executor
from parity.session.runner import run_one
from parity.session.selection.choose import catalogue_failures, in_catalogue
from parity.session.selection.expand import catalogue_jobs, jobs_for
from parity.session.selection.project import project_at
from parity.session.selection.settings import Settings
from parity.session.selection.targets import CATALOGUE, cases_in, cases_of

_SETTINGS = (
    *("backend", "engine", "world_size", "mesh", "dtype", "optimizer", "mode", "profile"),
    *("steps", "accumulate", "seed", "device", "tf32"),
)


class Run:
    """What the jobs of one pytest process share."""

    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        if not option.collectonly:
            check_folder(config.invocation_params.dir / option.parity_out)
        self.strict = option.parity_strict
        self.settings = Settings.from_flags({n: getattr(option, f"parity_{n}") for n in _SETTINGS})
        file = option.parity_known_failures or project_at(config.rootpath).known_failures
        self.known = known_failures.read_known_failures(Path(file)) if file else None
        self.executor = Executor(option.parity_timeout)
        config.add_cleanup(self.executor.close)
        self.cases: list[Case] = []
        self.untold: set[str] = set()
        """The ids of the jobs that were collected, until a report has said which are left out."""
        self._catalogue: list[Job] | None = None
        self._names: set[str] = set()
        self._root = config.rootpath

    def jobs_in(self, path: Path) -> list[Job]:
        backend = self.settings.first_backend
        if in_catalogue(path):
            # The profile picks among all of its files.
            if self._catalogue is None:
                cases = cases_of([str(CATALOGUE)], self.executor, backend)
                self.cases += cases
                self._catalogue = catalogue_jobs(cases, self.settings)
                self.known = catalogue_failures() if self.known is None else self.known
            return [job for job in self._catalogue if job.case.file == path.name]
        cases = cases_in(path, None, self.executor, backend)
        if path.name in self._names:
            name = path.relative_to(self._root) if path.is_relative_to(self._root) else path
            cases = [replace(case, file=str(name)) for case in cases]
        self._names.add(path.name)
        self.cases += cases
        return jobs_for(cases, self.settings)


_RUN = pytest.StashKey[Run]()


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            if _RUN not in self.config.stash:
                self.config.stash[_RUN] = Run(self.config)
            jobs = self.config.stash[_RUN].jobs_in(self.path)
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        self.config.stash[_RUN].untold.update(job.id for job in jobs)
        for job in jobs:
            name = job.id.removeprefix(f"{job.case.file}::")
            yield JobItem.from_parent(self, name=name, job=job)


class JobItem(pytest.Item):
    def __init__(self, *, job: Job, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.parity_job = job
        self.extra_keyword_matches.update({job.case.op, job.id})
        self.add_marker("parity")
        self._result: Result | None = None

    def runtest(self) -> None:
        run, job = self.config.stash[_RUN], self.parity_job
        if (result := run_one(job, run.executor).result) is None:
            pytest.skip("these axes don't apply to this subject")
        self._result = result = known_failures.applied(run.known or [], job.case, result)
        if result.status == "known-failure":
            pytest.xfail(result.message)
        if result.status in FAILING or (run.strict and result.status != "pass"):
            pytest.fail(str(result), pytrace=False)
        if result.status != "pass":
            pytest.skip(f"{result.status}: {result.message}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def parity_report(self, call: pytest.CallInfo[None]) -> pytest.TestReport:
        """The result rides on the report, which xdist carries to the controlling process."""
        report = pytest.TestReport.from_item_and_call(self, call)
        run = self.config.stash[_RUN]
        if call.when == "setup":
            lost = self.parity_job.result("crash", message="the pytest worker that ran it died")
            vars(report)["parity_if_lost"] = lost.model_dump_json()
            ids = [item.parity_job.id for item in self.session.items if isinstance(item, JobItem)]
            vars(report)["parity_stale"] = known_failures.stale(run.known or [], run.cases, ids)
            vars(report)["parity_left_out"] = sorted(run.untold.difference(ids))
            run.untold.clear()
        elif call.when == "call" and self._result:
            vars(report)["parity_result"] = self._result.model_dump_json()
            self._result = None
        return report
