"""Measures the time and memory of this process and all that it starts."""

import contextlib
import shutil
import tempfile
import threading
import time

import psutil


def resident(once=False):
    """Bytes. Pages that processes share count for each, or else `once`, which needs Linux."""
    total, me = 0, psutil.Process()
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss if once else process.memory_info().rss
    return total


class Usage:
    """A context manager that leaves `seconds` and the `peak` of `resident`."""

    def __enter__(self):
        self.peak, self.peak_once, self.disk, self._done = 0, 0, 0, threading.Event()
        self._free = _free_disk()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        self._started = time.monotonic()
        return self

    def __exit__(self, *_):
        self.seconds = time.monotonic() - self._started
        self._done.set()
        self._sampler.join()

    def __str__(self):
        once = f" ({self.peak_once / 1e9:.1f} then, with shared pages once)" * bool(self.peak_once)
        memory = f"{self.peak / 1e9:.1f} GB of memory{once}"
        return f"{self.seconds:.0f} s, {memory}, {self.disk / 1e9:.0f} GB of disk"

    def _sample(self):
        while not self._done.wait(0.1):
            self.peak = max(self.peak, now := resident())
            self.disk = max(self.disk, self._free - _free_disk())
            if psutil.LINUX and now == self.peak:  # it is slow to read
                self.peak_once = max(self.peak_once, resident(once=True))


def _free_disk():
    return shutil.disk_usage(tempfile.gettempdir()).free
