"""A process under the probe: its rank, its output, its seeds and its end."""

import contextlib
import faulthandler
import fcntl
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NoReturn, Protocol

from parity.subjects.script.lines import Tensor
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.template import LOG_OF
from parity.subjects.script.recording import Rank, Writer, all_done, index_path
from parity.subjects.script.site.sitecustomize import launched_as

STACK_SIGNAL = signal.SIGUSR2
PRINTED_BEFORE = "before"
"""Ends the name of a file that has the size of a log as training began."""
_WAIT_FOR_OTHERS = 60.0
"""In seconds, for ranks with no `Meeting`, which may never see each other finish."""


class Meeting(Protocol):
    """Of ranks that are on their own, and may be on hosts that share no folder."""

    run: str

    def finish(self) -> None: ...

    def all_done(self) -> bool: ...


class Process:
    def __init__(self) -> None:
        self.orders = Orders.of_this_process()
        self.folder = Path(self.orders.folder)
        self.watched_by = ""
        """Keras on torch is watched through Keras, and not through torch as well."""
        self.as_run_begins: list[Callable[[], None]] = []
        self.as_training_begins: list[Callable[[], None]] = []
        self.as_recording_restarts: list[Callable[[], None]] = []
        """What has been taken for training was none. Training will begin once more."""
        self.as_recording_ends: list[Callable[[Writer], None]] = []
        self.steps_done = 0
        """The steps that are judged, and have updated the weights."""
        self.began_dry = False
        """The first step's first passes have turned out to be a dry run."""
        self.stood_in: set[str] = set()
        """What the script has asked of GPUs, and has had done on the CPU."""
        self.meeting: Meeting | None = None
        self._writers: dict[int, Writer] = {}
        self._marks: set[str] = set()
        self._supervised = 0
        """The process that follows the supervisor. A forked rank has to do so anew."""

    def begin(self) -> None:
        """Once the framework is imported, and again in each copy of this process."""
        self.orders = orders = Orders.of_this_process()
        self.folder = Path(orders.folder)
        for name in {"probed", *self._marks}:
            self.mark(name)
        if launched := launched_as():
            self._own_log(launched[0])
        for tell in self.as_run_begins:
            tell()

    @cached_property
    def given(self) -> Rank | None:
        return self._own_part_of(self.orders.given)

    @cached_property
    def unnudged(self) -> Rank | None:
        return self._own_part_of(self.orders.unnudged)

    @cached_property
    def border(self) -> Rank | None:
        return self._own_part_of(self.orders.border)

    def _own_part_of(self, recording: str) -> Rank | None:
        """Once this process has begun to record, and so knows its rank if it can."""
        rank = min(self._writers, default=(launched_as() or (0,))[0])
        return Rank(index_path(Path(recording), rank)) if recording else None

    @property
    def is_recording(self) -> bool:
        return bool(self._writers)

    def begin_training(self) -> None:
        self.mark("training")
        if self.orders.goes_on:
            log = os.fstat(1)
            (self.folder / f"{log.st_ino}.{PRINTED_BEFORE}").write_text(str(log.st_size))
        for tell in reversed(self.as_training_begins):
            tell()

    def start_over(self) -> None:
        self.steps_done, self.began_dry = 0, False
        for name in ("given", "unnudged"):  # its rank may have changed
            vars(self).pop(name, None)
        for writer in self._writers.values():
            writer.start_over()
        for tell in self.as_recording_restarts:
            tell()

    def mark(self, name: str) -> None:
        """Tell the supervisor that something has happened. The mark keeps the first time."""
        if self.orders.supervisor:
            self._marks.add(name)
            with contextlib.suppress(FileExistsError):
                (self.folder / f"{name}.mark").touch(exist_ok=False)

    def writer(self, backend: str, joined: tuple[int, int] | None) -> Writer:
        """`joined` is the rank and world size, if the framework knows them."""
        rank, size = joined or launched_as() or (0, 1)
        if rank not in self._writers:
            if size > 1 and not self._writers:
                self._own_log(rank)
            self.be_supervised()
            self._claim(rank)
            alone = not self.orders.supervisor
            self._writers[rank] = Writer(self.folder, rank, size, backend, alone)
        return self._writers[rank]

    def seed_of_nudge(self, line: Tensor) -> int:
        return (self.orders.draw * 1009 + line.step) * 100003 + line.of

    def finish(self, problem: str = "") -> None:
        for writer in self._writers.values():
            for add_to in () if problem else self.as_recording_ends:
                add_to(writer)
            writer.close(problem, self.meeting.run if self.meeting else "", _packages())
        if self.meeting:
            self.meeting.finish()
        if problem:
            self.meeting = None  # the others may be waiting for this rank, and never finish
            self.mark("problem")

    def stop(self) -> NoReturn:
        """Others may still be in their last step, and would crash if this rank's sockets closed."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        deadline = time.monotonic() + _WAIT_FOR_OTHERS

        def may_leave() -> bool:
            if self.meeting:
                return self.meeting.all_done()
            return all_done(self.folder) or time.monotonic() > deadline

        while self.orders.supervisor or not may_leave():
            time.sleep(0.1)
        os._exit(0)

    def be_supervised(self) -> None:
        """It starts a thread, so the process can't become a template afterwards."""
        if self.orders.supervisor and self._supervised != os.getpid():
            self._supervised = os.getpid()
            stack = os.open(self.folder / f"{os.getpid()}.stack", os.O_CREAT | os.O_WRONLY)
            faulthandler.register(STACK_SIGNAL, stack, all_threads=False)
            threading.Thread(target=self._follow_supervisor, daemon=True).start()

    def _claim(self, rank: int) -> None:
        if not self.orders.supervisor:
            return
        try:  # the descriptor stays open, and the lock held, for as long as the process lives
            lock = os.open(self.folder / f"rank{rank}.lock", os.O_CREAT | os.O_WRONLY)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.mark("twice")
            self.stop()

    def _own_log(self, rank: int) -> None:
        """A helper that a rank starts keeps the output that it was given, which may be a pipe."""
        if self.orders.supervisor and os.environ.get(LOG_OF) != str(rank):
            os.environ[LOG_OF] = str(rank)
            (self.folder / f"{os.getpid()}.rank").write_text(str(rank))
            with (self.folder / f"rank{rank}.log").open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)

    def _follow_supervisor(self) -> None:
        """If that is killed outright, nobody else would end this process."""
        with contextlib.suppress(ProcessLookupError):
            while True:
                with contextlib.suppress(PermissionError):
                    os.kill(self.orders.supervisor, 0)
                time.sleep(1)
        os._exit(1)


def _packages() -> dict[str, str]:
    """A lazy module would import something if it were asked for an attribute."""
    found = {"Python": platform.python_version()}
    for name, module in list(sys.modules.items()):
        if "." not in name and name[:1] != "_" and name not in sys.stdlib_module_names:
            version = getattr(module, "__dict__", {}).get("__version__")
            found |= {name: str(version)} if isinstance(version, str) else {}
    return found
