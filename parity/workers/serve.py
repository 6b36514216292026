"""The worker's side: import one backend, then run what the parent sends until it goes away."""

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from parity import backends
from parity.errors import CaseError, Skip, UsageError, summary_of
from parity.workers import forking, messages
from parity.workers.process import RaisedError, WorkerError

_parent: Connection | None = None
_spoiled = False


def spoil() -> None:
    """Tell the parent not to give this process another case."""
    global _spoiled
    _spoiled = True


def announce(value: Any) -> None:
    """Leave the parent a word that it keeps even if this call then crashes or hangs."""
    _send("announcement", value)


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    """Keep the time spent inside, on starting processes, out of the job's timeout."""
    _send("clock", False)
    try:
        yield
    finally:
        _send("clock", True)


def _send(kind: str, value: Any) -> None:
    if _parent:
        messages.send(_parent, (kind, value, _spoiled))


def _end_with(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.5)
    if os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _answer(message: messages.Message) -> None:
    try:
        function, args = messages.opened(message)
        _send("answer", function(*args))
    except (CaseError, Skip, UsageError, WorkerError) as error:
        _send("error", error)
    except BaseException as error:  # a case may call sys.exit
        if (pytest := sys.modules.get("pytest")) and isinstance(error, pytest.skip.Exception):
            _send("error", Skip(error.msg or "the case called pytest.skip"))
        else:
            _send("error", RaisedError(summary_of(error), traceback.format_exc()))


def main(backend: str, descriptor: int, parent: int) -> None:
    connection = _attach(descriptor, parent)

    from parity.workers.startup import start

    start(backend)
    if sys.platform == "linux" and os.getpgid(0) == os.getpid() and backends.current().can_fork():
        importlib.import_module("parity.running.job")
        forking.keep_template(connection, lambda *ends: _serve(_attach(*ends)))
    _serve(connection)


def _attach(descriptor: int, parent: int) -> Connection:
    global _parent
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    os.set_inheritable(descriptor, False)
    _parent = Connection(descriptor)
    return _parent


def _serve(parent: Connection) -> NoReturn:
    _send("ready", None)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _answer(messages.receive(parent))
    _end_with(-1)


if __name__ == "__main__":
    # Under its own name, so that those who import this module share its state.
    from parity.workers import serve

    serve.main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
