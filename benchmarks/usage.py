"""Measures the time and memory of this process and all that it starts."""

import contextlib
import threading
import time

import psutil


def resident():
    """Bytes. Pages that processes share count once for each."""
    total, me = 0, psutil.Process()
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


class Usage:
    """A context manager that leaves `seconds` and the `peak` of `resident`."""

    def __enter__(self):
        self.peak, self._done = 0, threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        self._started = time.monotonic()
        return self

    def __exit__(self, *_):
        self.seconds = time.monotonic() - self._started
        self._done.set()
        self._sampler.join()

    def _sample(self):
        while not self._done.wait(0.1):
            self.peak = max(self.peak, resident())
