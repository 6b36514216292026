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
        if job.backend not in axes.installed_backends():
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
            result = self.call(job.backend, _run_job, job, hygiene.context())
        except (Skip, CaseError) as error:
            status = "skip" if isinstance(error, Skip) else "error"
            result = (worker.announcement or job).result(status, message=str(error))
        except WorkerError as error:
            settled = worker.announcement or job
            result = settled.result(error.status, message=error.summary, details=error.details)
        self._under_way = None
        self.inputs.add(worker.inputs)
        if result:
            result.seconds = round(time.monotonic() - started, 3)
            result = Credentials().in_result(result)
        return result

    def whereabouts(self, after: float) -> str:
        """Where its job is, if that has taken over so many seconds. From any thread."""
        under_way, worker, now = self._under_way, self._worker, time.monotonic()
        if not (under_way and worker) or now - under_way[1] < after:
            return ""
        job, begun = worker.announcement or under_way[0], dict(worker.steps_begun)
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


def _run_job(job: Job, caller: hygiene.Context) -> Result | None:
    from parity.loop.job import run_job  # only the worker needs it

    return run_job(job, caller)
