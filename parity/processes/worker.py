"""The parent's handle on one worker process, which runs the functions that it is sent."""

import contextlib
import errno
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal

import psutil

from parity.core import devices
from parity.processes import forking, inputs, messages, modules
from parity.processes.parent import progress
from parity.processes.scratch import LOGS_VARIABLE, Janitor

_STARTUP_SECONDS = 600
_IDLE_ANSWER_SECONDS = 60
# Frameworks keep every program that they have compiled, so a worker is replaced once it has grown.
_MOST_GROWTH = 768 * 2**20
# With huge pages, glibc hands out a large tensor's memory several times as fast.
_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_IDLE = re.compile(r"in receive\n.*serve\.py.* in _serve\n")


class WorkerError(Exception):
    """A worker gave no answer: `summary` is one line, `details` a traceback or its last output."""

    status: Literal["error", "crash", "timeout"] = "error"

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(summary, details)
        self.summary = summary
        self.details = details

    def __str__(self) -> str:
        return f"{self.summary}\n{self.details}".strip()


class RaisedError(WorkerError):
    """The function raised."""


class CrashError(WorkerError):
    """The process ended."""

    status = "crash"


class HungError(WorkerError):
    """The time ran out."""

    status = "timeout"


class Worker:
    """A process with one framework imported.

    A worker that another worker starts, such as a rank, joins that one's process group and log
    folder, so that the outermost parent can question and end them all. With `fork_with`, it is a
    copy of that worker as it was at its start, where there is one to be had, and the copies share
    the import of those modules.
    """

    def __init__(
        self,
        backend: str,
        label: str = "worker",
        env: Mapping[str, str] | None = None,
        fork_with: Sequence[str] | None = None,
    ) -> None:
        self.backend = backend
        self.label = label
        self.spoiled = False
        """A call changed the process for good, so that it should not serve another case."""
        self.announcement: Any = None
        self.steps_begun: dict[int, float] = {}
        """When each step of this call began."""
        """What the latest call announced."""
        self.inputs = inputs.Inputs()
        """What it has read and imported, and the workers that it started."""
        self._ready = self._busy = False
        self._first_size = 0
        inherited = os.environ.get(LOGS_VARIABLE)
        pinned = {} if inherited or env else devices.environment("cpu")
        self._janitor = None if inherited else Janitor()
        self._logs = self._janitor.folder if self._janitor else Path(str(inherited))
        ours, theirs = socket.socketpair()
        arguments = [backend, str(theirs.fileno()), str(os.getpid())]
        self._process: forking.Forked | subprocess.Popen[bytes]
        with theirs, tempfile.NamedTemporaryFile("ab", dir=self._logs, delete=False) as log:
            if fork_with is not None and forking.has_template():
                self._process = forking.Forked(theirs.fileno(), log.fileno(), env or {}, fork_with)
            else:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", "parity.processes.serve", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    env={
                        **_MALLOC,
                        **os.environ,
                        **pinned,
                        **(env or {}),
                        LOGS_VARIABLE: str(self._logs),
                    },
                    start_new_session=not inherited,
                )
        if self._janitor:
            self._janitor.watch(self._process.pid)
        self._log = Path(log.name).rename(self._logs / f"{self._process.pid}.{label}")
        self._connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return not self._connection.closed and self._process.poll() is None

    def memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def worn_out(self) -> bool:
        """Ask after each case: growth counts from the first time."""
        size = self.memory()
        self._first_size = self._first_size or size
        return self.spoiled or not self.alive or size - self._first_size > _MOST_GROWTH

    def outdated(self) -> bool:
        """Ask between cases: whether it has died, or holds a library that has been edited since."""
        try:
            return not self.alive or self.call(modules.outdated, timeout=_IDLE_ANSWER_SECONDS)
        except WorkerError:
            return True

    def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float | None = None,
        listener: Callable[[Any], None] | None = None,
    ) -> Any:
        """Run `function(*args)` there. The timeout is for silence, unless processes start."""
        self.submit(function, *args)
        left = timeout
        clock_runs = True
        while True:
            started = time.monotonic()
            if not self._connection.poll(left if clock_runs else _STARTUP_SECONDS):
                stacks = self._stacks()
                self.stop()
                busy = re.findall(r"^--- (rank \d+) ---$", stacks, re.MULTILINE)
                where = f"; still at work or waiting: {', '.join(busy)}" if busy else ""
                summary = f"no answer within {timeout or _STARTUP_SECONDS:g} s{where}"
                raise HungError(summary, stacks)
            if clock_runs and left is not None:
                left = max(0.0, left - (time.monotonic() - started))
            kind, value = self._receive()
            if kind == "answer":
                return value
            if kind == "clock" and value is None:
                left = timeout = None
            elif kind == "clock":
                clock_runs = value
            elif kind == "progress":
                left = timeout
                if value:
                    self.steps_begun[value] = time.monotonic()
            else:
                self.announcement = value
                if listener:
                    listener(value)

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        self.announcement, self.steps_begun = None, {}
        self.wait_until_ready()
        os.truncate(self._log, 0)
        self._busy = True
        try:
            messages.send(self._connection, (function, args))
        except OSError:
            raise self._crash() from None

    def wait_until_ready(self) -> None:
        if not self._ready:
            if not self._connection.poll(_STARTUP_SECONDS):
                self.stop()
                raise HungError(f"the {self.backend} {self.label} did not start")
            self._receive()
            self._ready = True

    def settles(self, seconds: float) -> bool:
        """Whether it is alive and idle within that time. An answer on its way is dropped."""
        with contextlib.suppress(Exception):
            if self._busy and self._connection.poll(seconds):
                self._receive()
        return self.alive and self._ready and not self._busy

    def kill(self) -> None:
        """End the process and all that it started. Another thread may be waiting in `call`."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not self._connection.closed:
                (os.killpg if self._janitor else os.kill)(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()
        if self._janitor:
            self._janitor.dismiss()

    def _receive(self) -> tuple[str, Any]:
        try:
            message = messages.receive(self._connection)
        except (EOFError, OSError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                self.stop()  # the rest of its answer is still on the way
                raise
            raise self._crash() from None
        kind, value, self.spoiled, read = messages.opened(message)
        self.inputs.add(read)
        inputs.adopt(read)
        self._busy = kind in ("clock", "progress", "announcement")
        if kind == "error":
            if isinstance(value, RaisedError) and self.label != "worker":
                raise RaisedError(f"{self.label}: {value.summary}", value.details)
            raise value
        return kind, value

    def _crash(self) -> CrashError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code is None:
            how = "closed its connection"
        elif code >= 0:
            how = f"exited with status {code}"
        else:
            how = f"was ended by {signal.Signals(-code).name}"
            if code == -signal.SIGKILL:
                how += ", as happens when memory runs out"
        output = _tail(self._log)
        self.stop()
        return CrashError(f"{self.label} {how}", output)

    def _stacks(self) -> str:
        """Have this worker, and those that it started, print where they are."""
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            family = {str(each.pid): each for each in [root, *root.children(recursive=True)]}
            logs = [log for log in self._logs.iterdir() if log.stem in family]
            for log in logs:
                family[log.stem].send_signal(signal.SIGUSR1)
            time.sleep(1)
            logs.sort(key=lambda log: log.suffix)
            tails = [(log.suffix[1:], _tail(log)) for log in logs]
            busy = [(label, text) for label, text in tails if not _IDLE.search(text)]
            return "\n\n".join(f"--- {label} ---\n{text}" for label, text in busy)
        return _tail(self._log)


def answers(workers: Sequence[Worker]) -> list[Any]:
    """Each worker's answer to what was submitted. The first failure is raised at once."""
    waiting = {worker._connection: worker for worker in workers}
    found: dict[Worker, Any] = {}
    while waiting:
        failures = []
        for connection in wait(list(waiting)):
            assert isinstance(connection, Connection)
            try:
                kind, value = waiting[connection]._receive()
            except Exception as failure:
                failures.append(failure)
                continue
            if kind == "answer":
                found[waiting.pop(connection)] = value
        if failures:
            # A rank that dies makes its peers raise; the death is the cause.
            raise next((each for each in failures if isinstance(each, CrashError)), failures[0])
    progress()
    return [found[worker] for worker in workers]


def _tail(log: Path, size: int = 8000) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - size))
        return file.read().decode(errors="replace").strip("\0 \n")
    return ""
