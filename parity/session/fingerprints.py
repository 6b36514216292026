"""What decided a verdict, in a form by which `--resume` knows that it still holds."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from parity.core.jobs import Job
from parity.core.results import Result
from parity.processes.inputs import ALL_VARIABLES, Inputs
from parity.session.known_failures import KnownFailure
from parity.session.outcome import environment

_LARGE = 256 << 20
"""A file above this size is known by its size and time, and any other by its content."""
_NO_VERDICT = ("error", "crash", "timeout", "skip")


class Fingerprints:
    """Each has two parts: of what the job was asked to do, and of what it then read and imported.

    Make this before any worker starts: a file that changes from then on may have been read either
    before or after the change.
    """

    def __init__(self) -> None:
        self._started = time.time_ns()
        self._common: tuple[object, ...] = ()
        self._file = functools.cache(_state_of_file)
        self._package = functools.cache(_state_of_package)

    def expect(self, known: Sequence[KnownFailure]) -> None:
        """Known failures are a part of each verdict."""
        found = environment()
        path = os.environ.get("PYTHONPATH", "")
        self._common = (found["versions"], found["python"], path, _digest(known))

    def mark(self, result: Result, job: Job, inputs: Inputs) -> None:
        if job.is_script:  # what its commands read is not known, so its verdict is never kept
            return
        files = inputs.named("file") | set(_named_files(job))
        result.files_read = sorted(map(_short, files))
        result.packages = sorted(inputs.named("package"))
        result.variables = sorted(inputs.named("variable"))
        states = [*map(self._file, result.files_read), *map(self._package, result.packages)]
        if all(changed < self._started for _, changed in states):
            result.fingerprint = self._of(job, result)

    def verdicts(self, jobs: Iterable[Job], earlier: Iterable[Result]) -> dict[str, Result]:
        """By job id, those that still hold."""
        by_request = {self._of_request(job): job for job in jobs}
        found = {}
        for result in earlier:
            job = by_request.get(result.fingerprint.partition("-")[0])
            has_verdict = result.status not in _NO_VERDICT
            if job and has_verdict and result.fingerprint == self._of(job, result):
                found[job.id] = result
        return found

    def _of(self, job: Job, result: Result) -> str:
        files = [(each, self._file(each)[0]) for each in result.files_read]
        packages = [(each, self._package(each)[0]) for each in result.packages]
        variables = [(each, _state_of_variable(each)) for each in result.variables]
        return f"{self._of_request(job)}-{_digest((files, packages, variables))}"

    def _of_request(self, job: Job) -> str:
        return _digest((job, self._common))


def _named_files(job: Job) -> Iterator[str]:
    """Native code may be all that reads them."""
    for each in (job.case.source.location, job.engine.rpartition(":")[0], job.data, job.layout):
        if each and os.path.isfile(each):
            yield os.path.abspath(each)


def _short(path: str) -> str:
    is_here = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) + "/" * path.endswith("/") if is_here else path


def _state_of_variable(name: str) -> object:
    return sorted(os.environ) if name == ALL_VARIABLES else os.environ.get(name)


def _state_of_file(path: str) -> tuple[str, int]:
    """A digest, and when it last changed."""
    with contextlib.suppress(OSError, ValueError):
        about = os.stat(path)
        if path.endswith("/"):
            return _digest(sorted(os.listdir(path))), about.st_ctime_ns
        if stat.S_ISDIR(about.st_mode):
            return _digest(os.path.islink(path) and os.readlink(path)), 0
        if about.st_size > _LARGE or not stat.S_ISREG(about.st_mode):
            return _digest((about.st_size, about.st_mtime_ns)), about.st_ctime_ns
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest(), os.stat(path).st_ctime_ns
    return "missing", 0


def _state_of_package(name: str) -> tuple[str, int]:
    """By the sizes and times of its files, since one may be edited or reinstalled as it is."""
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except (ImportError, ValueError):
        spec = None
    roots = spec and (spec.submodule_search_locations or [spec.origin or ""])
    found = sorted(each for root in roots or () for each in _files_under(root))
    return _digest([each[:3] for each in found]), max((each[3] for each in found), default=0)


def _files_under(path: str) -> Iterator[tuple[str, int, int, int]]:
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR((about := os.stat(path)).st_mode):
            yield path, about.st_size, about.st_mtime_ns, about.st_ctime_ns
            return
        for name in os.listdir(path):
            if name not in ("__pycache__", "include"):  # the frameworks ship thousands of headers
                yield from _files_under(os.path.join(path, name))


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
