"""A command under the probe, which leaves no process behind however it ends."""

import contextlib
import itertools
import os
import re
import shlex
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import psutil

from parity.core.errors import UsageError
from parity.processes.scratch import Janitor
from parity.subjects.script import site
from parity.subjects.script.files.choosing import Files, Views
from parity.subjects.script.files.view import View
from parity.subjects.script.launchers.commands import fitted, has_launcher
from parity.subjects.script.launchers.launcher import Here
from parity.subjects.script.orders import VARIABLE, Orders
from parity.subjects.script.probe import template
from parity.subjects.script.probe.process import STACK_SIGNAL
from parity.subjects.script.recording import all_done
from parity.subjects.script.running import devices, processes
from parity.subjects.script.running.templates import Templates

_SITE = str(Path(site.__file__).parent)
_SHELL_CANNOT_RUN = (126, 127)


@dataclass(frozen=True)
class Ending:
    code: int | None
    """The command's exit status; None if it was still running."""
    timed_out: bool = False
    refused: str = ""
    """The file of the user's that it was about to change, if it was stopped for that."""
    seconds: float = 0.0
    """Without the imports that later runs are spared."""


def must_exit(orders: Orders) -> bool:
    """Its recording is written as it ends, which a crash does too."""
    return orders.runs_to_its_end and not (Path(orders.folder) / "cut.mark").exists()


class Command:
    """Text for the shell. If it is only Python or a launcher, one start serves for every run."""

    def __init__(self, text: str, view: View, janitor: Janitor, folder: Callable[[], Path]) -> None:
        """`folder` makes one that the command can read and write."""
        self._text, self._token = text, uuid.uuid4().hex
        self.view, self._janitor, self._new_folder = view, janitor, folder
        self._process: subprocess.Popen[bytes] | None = None
        self._port: socket.socket | None = None
        self._templates = Templates(folder())

    @contextlib.contextmanager
    def new_files(self, inherited: Path | None = None) -> Iterator[View]:
        """For one run: the user's, or those that an earlier run has left."""
        try:
            if inherited:
                self.view.lay_out_from(inherited)
            else:
                self.view.lay_out()
            yield self.view
        finally:
            self.view.discard()

    def run(
        self, orders: Orders, timeout: float, tick: Callable[[], None] = lambda: None
    ) -> Ending:
        """Within `new_files`. Under a supervisor, the output goes to the recording's folder."""
        folder, started = Path(orders.folder), time.time()
        try:
            if self._templates.can_serve:
                (folder / template.LOG).touch()
                self._janitor.watch(os.getpgid(first := self._templates.processes[0].pid))
                self.view.renew(first)
                self._templates.order(orders)
            else:
                self._start(orders)
            ending = self._wait(orders, started, timeout, tick)
            if ending.timed_out:
                self._ask_for_stacks(folder)
            self._end_run()
        except BaseException:
            self.close()
            raise
        finally:
            self._janitor.watch(None)
        ran = any(folder.glob("*.mark" if orders.supervisor else "rank*"))
        if ending.code in _SHELL_CANNOT_RUN and not ran:
            log = folder / template.LOG
            said = log.read_text(errors="replace") if orders.supervisor else "no such program"
            said = said.strip().rpartition("\n")[2]
            raise UsageError(f"can't run {self._text!r}: {said}")
        seconds = time.time() - max(started, self._templates.taken_at)
        return replace(ending, refused=self.view.refused(), seconds=seconds)

    def close(self) -> None:
        if self._process or self._templates.processes:
            processes.end(self._started)
        if self._port:
            self._port.close()
        self._process, self._port, self._templates.processes = None, None, []

    def _start(self, orders: Orders) -> None:
        self.close()
        text, ours = self._text, _environment() | devices.environment(orders)
        if orders.supervisor:
            text, for_launchers = fitted(text, self._here(orders))
            ours = _for_jax(Path(orders.folder).parent) | ours | for_launchers
        launch = self.view.launch(["/bin/sh", "-c", _keeping_our_path(text)], ours)
        env = launch.env | {VARIABLE: orders.encoded(), processes.TOKEN: self._token}
        if orders.supervisor and (variable := _for_templates(text)):
            self._templates = Templates(self._new_folder())
            env[variable] = str(self._templates.folder)
        with contextlib.ExitStack() as stack:
            log = None
            if orders.supervisor:
                log = stack.enter_context((Path(orders.folder) / template.LOG).open("ab"))
            self._process = subprocess.Popen(
                launch.words,
                env=env,
                cwd=launch.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._janitor.watch(self._process.pid)

    def _here(self, orders: Orders) -> Here:
        """While our socket is bound, the system gives its port only to one who asks for it."""
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        has_gpus = orders.device in ("auto", "cuda") and devices.real_gpus()
        return Here(self._port.getsockname()[1], None if has_gpus else orders.gpus)

    def _wait(
        self, orders: Orders, started: float, timeout: float, tick: Callable[[], None]
    ) -> Ending:
        folder, deadline = Path(orders.folder), time.monotonic() + timeout
        while (code := self._exit_status(folder)) is None:
            self._templates.answer(self.view)
            stopped = any((folder / f"{name}.mark").exists() for name in ("problem", "twice"))
            is_done = not must_exit(orders) and all_done(folder, since=started)
            if stopped or self.view.refused() or is_done:
                break
            if time.monotonic() > deadline:
                return Ending(None, timed_out=True)
            tick()
            time.sleep(0.02 if time.time() < started + 5 else 0.1)
        return Ending(code)

    def _exit_status(self, folder: Path) -> int | None:
        if (code := self._templates.exit_status(folder)) is not None:
            return code
        if self._process:
            return self._process.poll()
        return None if self._templates.can_serve else -signal.SIGKILL

    def _started(self) -> list[psutil.Process]:
        roots = [each.pid for each in self._templates.processes if processes.is_alive(each)]
        if self._process and self._process.poll() is None:
            roots.append(self._process.pid)
        return processes.started_by(roots, self._token)

    def _ask_for_stacks(self, folder: Path) -> None:
        for each in self._started():
            if (folder / f"{each.pid}.stack").exists():
                with contextlib.suppress(psutil.Error):
                    each.send_signal(STACK_SIGNAL)
        time.sleep(0.5)

    def _end_run(self) -> None:
        """A launcher ends too, or it might start a rank anew while no view guards the files."""
        processes.end(lambda: [e for e in self._started() if e not in self._templates.processes])
        if self._process and self._process.poll() is not None:
            self._process = None


class Commands:
    """The commands of one or more jobs, and the temporary folder that they share."""

    def __init__(self, files: Files | None = None, shared: Sequence[Path] = ()) -> None:
        """`shared` are further folders that the probe has to write to."""
        self._files, self._shared = files or Files(), shared
        self._started: dict[tuple[str, bool, int, str, int, int, View | None], Command] = {}
        self._janitor, self._numbers = Janitor(), itertools.count()
        (runs := self._janitor.folder / "runs").mkdir()
        self.folder = runs.resolve()
        """It has the folders of all runs."""

    @cached_property
    def views(self) -> Views:
        return Views(self._files, self._janitor.folder, [self.folder, *self._shared])

    def get(self, text: str, orders: Orders, view: View | None = None) -> Command:
        """Jobs that share a command need not start it again, unless they need other devices.

        One that resumes another has that one's `view`.
        """
        devices = orders.device, orders.gpus, orders.jax_devices
        key = text, orders.reference, orders.seed, *devices, view
        if key not in self._started:
            view = view or self.views.new()
            self._started[key] = Command(text, view, self._janitor, self.new_folder)
        return self._started[key]

    def release(self, candidate: str) -> None:
        """Its templates hold memory, and no further job needs them."""
        for (text, is_reference, *_), command in self._started.items():
            if text == candidate and not is_reference:
                command.close()

    def new_folder(self) -> Path:
        """One that every run can read and write."""
        (folder := self.folder / str(next(self._numbers))).mkdir()
        return folder

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._janitor.dismiss)
            for each in self._started.values():
                stack.callback(each.close)


def _for_templates(command: str) -> str:
    """The variable that asks for them. Whatever else a shell does has to be done for each run."""
    if re.search(r"[;&|<>`\n]|\$\(", command):
        return ""
    if has_launcher(command):
        return template.FOR_THE_RANKS
    try:
        words = [each for each in shlex.split(command) if not re.match(r"\w+=", each)]
    except ValueError:
        return ""
    is_python = words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0]))
    return template.FOR_THE_COMMAND if is_python else ""


def _environment() -> dict[str, str]:
    env = {**os.environ, "PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, env.get("PYTHONPATH")]))
    env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does for its ranks
    env.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # or float32 would have 10 bits
    return env


def _for_jax(runs: Path) -> dict[str, str]:
    """An eager step is mostly the compiling of each operation, which later runs are spared."""
    return {
        "JAX_COMPILATION_CACHE_DIR": str(runs / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def _keeping_our_path(command: str) -> str:
    """`PYTHONPATH=src python train.py` would drop the probe."""
    ours = re.sub(r"[^\w/.-]", lambda odd: f"\\{odd[0]}", _SITE)
    return re.sub(r"(?<![\w$\"'{])PYTHONPATH=", lambda start: f"{start[0]}{ours}:", command)
