"""All the processes that a command has started, and how they are ended."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

TOKEN = "PARITY_SCRIPT_RUN"


def started_by(roots: Sequence[int], token: str) -> list[psutil.Process]:
    """Launchers start sessions of their own, and a crashed one leaves orphans. Both inherit the
    token in their environment, which no other process has."""
    found = []
    for pid in roots:
        with contextlib.suppress(psutil.Error):
            found += [root := psutil.Process(pid), *root.children(recursive=True)]
    for each in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if each.environ().get(TOKEN) == token:
                found.append(each)
    return list(filter(is_alive, dict.fromkeys(found)))


def end(find: Callable[[], list[psutil.Process]]) -> None:
    """All are stopped first, so that none reports the death of another, or replaces it."""
    with _undisturbed():
        while alive := find():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for each in alive:
                    with contextlib.suppress(psutil.Error):
                        each.send_signal(number)
            deadline = time.monotonic() + 10
            while any(map(is_alive, alive)):
                if time.monotonic() > deadline:  # it is stuck in the kernel, or is another user's
                    return
                time.sleep(0.005)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """A second Ctrl-C waits until all have been ended."""
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
