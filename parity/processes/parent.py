"""What a worker can tell its parent in the middle of a call."""

import contextlib
from collections.abc import Iterator
from multiprocessing.connection import Connection

from parity.processes import inputs, messages

_parent: Connection | None = None
_spoiled = False


def connect(connection: Connection) -> None:
    global _parent
    _parent = connection


def spoil() -> None:
    """Tell the parent not to give this process another case."""
    global _spoiled
    _spoiled = True


def announce(value: object) -> None:
    """Leave the parent a word that it keeps even if this call then crashes or hangs."""
    send("announcement", value)


def progress(step: int = 0) -> None:
    """A part of the job is done, so its timeout starts anew. With `step`, that step begins."""
    send("progress", step)


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    """Keep the time spent inside, on starting processes or Keras, out of the job's timeout."""
    send("clock", False)
    try:
        yield
    finally:
        send("clock", True)


def clock_ended() -> None:
    """The rest of this call has no timeout: it keeps the time itself."""
    send("clock", None)


def send(kind: str, value: object) -> None:
    if _parent and not _parent.closed:
        messages.send(_parent, (kind, value, _spoiled, inputs.news()))
