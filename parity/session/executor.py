"""Runs jobs one after another in a warm worker, and turns whatever happens into a result."""

import time
from collections.abc import Callable
from typing import Any

import parity.subjects  # noqa: F401  (registers the kinds of subject)
from parity.core import axes, devices
from parity.core.credentials.hiding import Credentials
from parity.core.errors import CaseError, Skip, UsageError
from parity.core.jobs import Job
from parity.core.records import Status
from parity.core.results import Result
from parity.core.wording import time_left
from parity.processes import hygiene
from parity.processes.inputs import Inputs
from parity.processes.worker import Worker, WorkerError

DEFAULT_TIMEOUT = 300.0


class Executor:
    """Keeps one backend's worker alive."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = timeout
        self.inputs = Inputs()
        """What the latest job read and imported."""
        self._worker: Worker | None = None
        self._under_way: tuple[Job, float] | None = None
        self._environment = devices.environment("cpu")

    @property
    def backend(self) -> str | None:
        return self._worker.backend if self._worker else None

    def run(self, job: Job) -> Result | None:
        """None if the job's axes turn out not to apply to its subject. Raises only `UsageError`."""
        self.inputs = Inputs()
        if not job.is_script and job.backend not in axes.installed_backends():
            return job.result("skip", message=axes.not_installed(job.backend))
        if (environment := devices.environment(job.device, job.tf32)) != self._environment:
            self.close()
            self._environment = environment
        worker = self._fresh(job.backend)
        worker.inputs.of_job.clear()
        started = time.monotonic()
        status: Status
        try:
            worker.wait_until_ready()
            self._under_way = job, (started := time.monotonic())
            result = self.call(job.backend, _run_job, job, hygiene.context(), self.timeout)
        except (Skip, CaseError) as error:
            status = "skip" if isinstance(error, Skip) else "error"
            result = _settled(worker, job).result(status, message=str(error))
        except WorkerError as error:
            settled = _settled(worker, job)
            result = settled.result(error.status, message=error.summary, details=error.details)
        self._under_way = None
        self.inputs.add(worker.inputs)
        if result:
            result.seconds = round(time.monotonic() - started, 3)
            result.selected_as = job.id if result.id != job.id else ""
            result = Credentials().in_result(result)
        return result

    def whereabouts(self, after: float) -> str:
        """Where its job is, if that has taken over so many seconds. From any thread."""
        under_way, worker, now = self._under_way, self._worker, time.monotonic()
        if not (under_way and worker) or now - under_way[1] < after:
            return ""
        job, begun = _settled(worker, under_way[0]), dict(worker.steps_begun)
        if job.is_script:
            return f"{job.id}: {str(worker.announcement or 'starting').strip()}"
        if not (step := max(begun, default=0)):
            return f"{job.id}: still being built"
        text = f"{job.id}: at step {step} of {job.steps}"
        left = (begun[step] - begun[1]) / max(1, step - 1) * job.steps - (now - begun[1])
        return f"{text} ({time_left(left)})" if left > 1 else text

    def call(self, backend: str, function: Callable[..., Any], *args: Any) -> Any:
        worker = self._warm(backend)
        try:
            return worker.call(function, *args, timeout=self.timeout)
        except (Skip, CaseError, UsageError, WorkerError):
            raise
        except BaseException:  # interrupted: the worker is still at it
            worker.spoiled = True
            raise
        finally:
            if worker.worn_out():
                self.close()

    def kill(self) -> None:
        """From any thread."""
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def _fresh(self, backend: str) -> Worker:
        """A warm worker, unless a library that it has imported has been edited since."""
        if (worker := self._worker) and worker.backend == backend and worker.outdated():
            self.close()
        return self._warm(backend)

    def _warm(self, backend: str) -> Worker:
        if self._worker is None or self._worker.backend != backend or not self._worker.alive:
            self.close()
            self._worker = Worker(backend, env=self._environment)
        return self._worker


def _settled(worker: Worker, job: Job) -> Job:
    """A model's worker announces the job with its own axes, and a script's where it is."""
    return worker.announcement if isinstance(worker.announcement, Job) else job


def _run_job(job: Job, caller: hygiene.Context, timeout: float) -> Result | None:
    """Only the worker needs these imports."""
    if job.is_script:
        from parity.session.script_jobs import as_the_caller, run_script_job

        return as_the_caller(caller, run_script_job, job, timeout)
    from parity.loop.job import run_job

    return run_job(job, caller)
