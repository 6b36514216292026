"""Messages between processes. Large arrays travel one at a time, and are stored on arrival."""

import pickle
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

_LARGE = 2**20

Message = tuple[bytes, list[Any]]
"""A pickle, and the large buffers that it refers to."""


def send(connection: Connection, value: Any) -> None:
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LARGE:
            buffers.append(raw)
        return raw.nbytes < _LARGE

    text = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL, stays_inside)
    connection.send((text, len(buffers)))
    for buffer in buffers:
        from parity.core import spill  # NumPy is loaded by now

        connection.send_bytes(buffer)
        spill.release()


def receive(connection: Connection) -> Message:
    text, count = connection.recv()
    if not count:
        return text, []
    import numpy as np

    from parity.core import spill

    parts = ((index, np.frombuffer(connection.recv_bytes(), np.uint8)) for index in range(count))
    return text, list(spill.stored(parts).values())


def opened(message: Message) -> Any:
    """Apart from `receive`, since this may run a user's code, and raise anything."""
    return pickle.loads(message[0], buffers=message[1])
