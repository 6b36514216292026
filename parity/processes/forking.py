"""Starts workers as copies of one that has imported its framework and has run nothing yet.

That takes milliseconds where a new interpreter takes seconds, and the copies share its memory.
"""

import gc
import importlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

_template: Connection | None = None


def keep_template(inherited: Connection, serve: Callable[[int, int], NoReturn]) -> None:
    """Set a copy of this process aside. Its own copies call `serve(descriptor, parent)`."""
    global _template
    ours, theirs = (Connection(each.detach()) for each in socket.socketpair())
    if os.fork():
        theirs.close()
        _template = ours
        return
    try:
        # Or the parent would not see this worker's end.
        inherited.close()
        ours.close()
        _make_copies(theirs, serve)
    finally:
        os._exit(0)


def has_template() -> bool:
    return _template is not None


class Forked:
    """The part of `subprocess.Popen` that a worker's handle uses."""

    def __init__(
        self, descriptor: int, log: int, env: Mapping[str, str], imports: Sequence[str]
    ) -> None:
        assert _template
        self._template = _template
        self._template.send((dict(env), imports, dict(os.environ)))
        for each in (descriptor, log):
            send_handle(self._template, each, 0)
        self.pid: int = self._template.recv()
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self._template.send(self.pid)
            self.returncode = self._template.recv()
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.005)


def _make_copies(requests: Connection, serve: Callable[[int, int], NoReturn]) -> None:
    """A request is a new copy's environment and imports, or the id of one to ask after."""
    me = os.getpid()
    while True:
        if isinstance(request := requests.recv(), int):
            ended, status = os.waitpid(request, os.WNOHANG)
            requests.send(os.waitstatus_to_exitcode(status) if ended else None)
            continue
        descriptor, log = recv_handle(requests), recv_handle(requests)
        env, imports, while_importing = request
        _import(imports, while_importing)
        if not (pid := os.fork()):
            requests.close()
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.environ.update(env)
            serve(descriptor, me)
        os.close(descriptor)
        os.close(log)
        requests.send(pid)


def _import(names: Sequence[str], environment: Mapping[str, str]) -> None:
    """A library may read variables as it is imported, and a case may have set them first."""
    if sys.modules.keys() >= set(names):
        return
    own = dict(os.environ)
    os.environ.update(environment)
    for name in names:
        importlib.import_module(name)
    for name in environment.keys() - own.keys():
        os.environ.pop(name, None)
    os.environ.update({name: own[name] for name in own.keys() & environment.keys()})
    gc.freeze()  # a collection in a copy would write to every object, and so share none
