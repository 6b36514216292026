"""Messages between processes.

An array that lies in a temporary file stays there, and the other side maps that file. Other large
arrays travel one at a time, and are stored on arrival.
"""

import pickle
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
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
    if not buffers:
        return connection.send((text, []))
    from parity.core import spill  # NumPy is loaded by now

    places = list(map(spill.place_of, buffers))
    files = list(dict.fromkeys(place[0] for place in places if place))
    spans = [
        place and (files.index(place[0]), slice(place[1], place[1] + buffer.nbytes))
        for place, buffer in zip(places, buffers, strict=True)
    ]
    connection.send((text, spans))
    for file in files:
        send_handle(connection, file.descriptor, 0)
    for buffer, span in zip(buffers, spans, strict=True):
        if not span:
            connection.send_bytes(buffer)


def receive(connection: Connection) -> Message:
    text, spans = connection.recv()
    if not spans:
        return text, []
    import numpy as np

    from parity.core import spill

    count = len({span[0] for span in spans if span})
    files = [spill.MappedFile.of(recv_handle(connection)) for _ in range(count)]

    def buffer(span: tuple[int, slice] | None) -> np.ndarray:
        if not span:
            return np.frombuffer(connection.recv_bytes(), np.uint8)
        return np.ndarray(len(files[span[0]]), np.uint8, files[span[0]])[span[1]]

    return text, list(spill.stored(enumerate(map(buffer, spans))).values())


def opened(message: Message) -> Any:
    """Apart from `receive`, since this may run a user's code, and raise anything."""
    return pickle.loads(message[0], buffers=message[1])
