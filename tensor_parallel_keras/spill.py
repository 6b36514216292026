"""Memory that is backed by temporary files, so that the system can take it back at any time."""

import ctypes
import mmap
import os
import platform
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

_FILE_SIZE = 1 << 30  # a mapping holds a file descriptor, so many values share one
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Spill:
    """A file has no name, and is gone once nothing refers to what was stored in it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._free = memoryview(b"")

    def store(self, data: Any) -> memoryview:
        """A writable copy of a buffer of bytes."""
        size = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._file is None or size > len(self._free):
            self.close()
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.truncate(length := max(size, _FILE_SIZE))
            _mappings.add(mapping := mmap.mmap(self._file.fileno(), length))
            self._free = memoryview(mapping)
        # Not through the mapping, where a full disk would kill the process.
        self._file.seek(-len(self._free), 2)
        self._file.write(data)
        self._file.flush()
        stored, self._free = self._free[: len(data)], self._free[size:]
        return stored

    def close(self) -> None:
        """What was stored stays valid."""
        if self._file is not None:
            self._file.close()
        self._file, self._free = None, memoryview(b"")


@contextmanager
def off_the_heap() -> Iterator[None]:
    """Have large blocks go back to the system as they are freed.

    glibc's heap does not reuse a freed aligned block for the next of the same size, so it would
    grow by every value that passes through. Its thresholds cannot be read: they are left at the
    highest values that it would choose by itself, and left alone if the user has chosen one.
    """
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def release() -> None:
    """Give back the pages that reading or writing has brought in. No value changes."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_mappings):
            mapping.madvise(mmap.MADV_DONTNEED)
