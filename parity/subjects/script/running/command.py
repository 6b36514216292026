"""A command under the probe, which leaves no process behind however it ends."""

import contextlib
import os
import re
import shlex
import subprocess
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from parity.core.errors import UsageError
from parity.subjects.script import site
from parity.subjects.script.orders import VARIABLE, Orders
from parity.subjects.script.probe import template
from parity.subjects.script.probe.process import STACK_SIGNAL
from parity.subjects.script.recording import all_done
from parity.subjects.script.running import processes

_SITE = str(Path(site.__file__).parent)
_SHELL_CANNOT_RUN = (126, 127)


@dataclass(frozen=True)
class Ending:
    code: int | None
    """The command's exit status; None if it was still running."""
    timed_out: bool = False


class Command:
    """Text is for the shell. If it is only Python with a script, one start serves for every run."""

    def __init__(self, words: str | Sequence[str]) -> None:
        self._words, self._token = words, uuid.uuid4().hex
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: int | None = None
        self._template: set[int] = set()
        """The process that makes the copies, and the shell that started it."""

    def run(self, orders: Orders, timeout: float) -> Ending:
        """Under a supervisor, the output goes to the recording's folder."""
        folder, started = Path(orders.folder), time.time()
        try:
            if self._template and self._process and self._pipe and self._process.poll() is None:
                (folder / template.LOG).touch()
                os.write(self._pipe, f"{orders.encoded()}\n".encode())
            else:
                self._start(orders)
            ending = self._wait(folder, started, timeout)
            if ending.timed_out:
                self._ask_for_stacks(folder)
            self._end_run(folder)
        except BaseException:
            self.close()
            raise
        ran = not orders.supervisor or any(folder.glob("*.mark"))
        if ending.code in _SHELL_CANNOT_RUN and not ran:
            said = (folder / template.LOG).read_text(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(f"can't run {self._words!r}: {said}")
        return ending

    def close(self) -> None:
        if self._process:
            processes.end(self._process, self._token)
        if self._pipe:
            os.close(self._pipe)
        self._process, self._pipe, self._template = None, None, set()

    def _start(self, orders: Orders) -> None:
        self.close()
        words, env = self._words, _environment(orders) | {processes.TOKEN: self._token}
        with contextlib.ExitStack() as stack:
            log, kept = None, []
            if orders.supervisor:
                log = stack.enter_context((Path(orders.folder) / template.LOG).open("ab"))
            if orders.supervisor and isinstance(words, str) and _is_only_python(words):
                theirs, self._pipe = os.pipe()
                stack.callback(os.close, theirs)
                env[template.DESCRIPTOR], kept = str(theirs), [theirs]
            try:
                self._process = subprocess.Popen(
                    _keeping_our_path(words) if isinstance(words, str) else words,
                    shell=isinstance(words, str),
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=kept,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"can't run {words[0]!r}: {error.strerror}") from None

    def _wait(self, folder: Path, started: float, timeout: float) -> Ending:
        assert self._process
        deadline = time.monotonic() + timeout
        while (code := self._process.poll()) is None:
            if (folder / template.EXIT).exists():
                return Ending(int((folder / template.EXIT).read_text()))
            stopped = any((folder / f"{name}.mark").exists() for name in ("problem", "twice"))
            if stopped or all_done(folder, since=started):
                break
            if time.monotonic() > deadline:
                return Ending(None, timed_out=True)
            time.sleep(0.02)
        return Ending(code)

    def _ask_for_stacks(self, folder: Path) -> None:
        assert self._process
        for each in processes.started_by(self._process, self._token):
            if (folder / f"{each.pid}.stack").exists():
                with contextlib.suppress(psutil.Error):
                    each.send_signal(STACK_SIGNAL)
        time.sleep(0.5)

    def _end_run(self, folder: Path) -> None:
        assert self._process
        with contextlib.suppress(FileNotFoundError):
            self._template = {int((folder / template.TEMPLATE).read_text()), self._process.pid}
        processes.end(self._process, self._token, self._template)


def _is_only_python(command: str) -> bool:
    """Whatever else a shell would do for it has to be done for each run."""
    if re.search(r"[;&|<>`\n]|\$\(", command):
        return False
    try:
        words = [each for each in shlex.split(command) if not re.match(r"\w+=", each)]
    except ValueError:
        return False
    return bool(words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0])))


def _environment(orders: Orders) -> dict[str, str]:
    env = {**os.environ, VARIABLE: orders.encoded(), "PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, env.get("PYTHONPATH")]))
    env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does for its ranks
    env.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # or float32 would have 10 bits
    return env


def _keeping_our_path(command: str) -> str:
    """`PYTHONPATH=src python train.py` would drop the probe."""
    ours = re.sub(r"[^\w/.-]", lambda odd: f"\\{odd[0]}", _SITE)
    return re.sub(r"(?<![\w$\"'{])PYTHONPATH=", lambda start: f"{start[0]}{ours}:", command)
