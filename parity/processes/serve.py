"""The worker's side: import one backend, then run what the parent sends until it goes away."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from parity.core.axes import NO_FRAMEWORK
from parity.core.errors import CaseError, Skip, UsageError, summary_of
from parity.processes import forking, listening, messages
from parity.processes.parent import connect, send
from parity.processes.startup import start
from parity.processes.worker import RaisedError, WorkerError


def _end_with(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.5)
    if os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _answer(message: messages.Message) -> None:
    try:
        function, args = messages.opened(message)
        send("answer", function(*args))
    except (CaseError, Skip, UsageError, WorkerError) as error:
        send("error", error)
    except BaseException as error:  # a case may call sys.exit
        if (pytest := sys.modules.get("pytest")) and isinstance(error, pytest.skip.Exception):
            send("error", Skip(error.msg or "the case called pytest.skip"))
        else:
            send("error", RaisedError(summary_of(error), traceback.format_exc()))


def main(backend: str, descriptor: int, parent: int) -> None:
    connection = _attach(descriptor, parent)
    if backend == NO_FRAMEWORK:
        _serve(connection)
    try:
        process = start(backend)
    except Exception as error:
        send(
            "error",
            RaisedError(f"{backend} did not start: {summary_of(error)}", traceback.format_exc()),
        )
        raise
    if sys.platform == "linux" and os.getpgid(0) == os.getpid() and process.can_fork():
        forking.keep_template(connection, lambda *ends: _serve(_attach(*ends)))
    _serve(connection)


def _attach(descriptor: int, parent: int) -> Connection:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    os.set_inheritable(descriptor, False)
    connect(connection := Connection(descriptor))
    return connection


def _serve(parent: Connection) -> NoReturn:
    listening.listen()
    send("ready", None)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _answer(messages.receive(parent))
    _end_with(-1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
