"""Keeps a large model's arrays in temporary files, so that they are in memory only while in use."""

import contextlib
import ctypes
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

K = TypeVar("K")
V = TypeVar("V")

IN_MEMORY = 32 * 2**20
"""Bytes of each group of arrays. A small model never reaches the disk."""
_SMALLEST = 2**16
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def stored(pairs: Iterable[tuple[K, V]]) -> dict[K, V]:
    """As `dict`, but large arrays are read-only views of one file, which is deleted with them.

    Pass a generator, so that each array can be freed before the next is made.
    """
    found: dict[K, Any] = {}
    places: dict[K, tuple[tuple[int, ...], np.dtype, int]] = {}
    kept, file = 0, None
    with contextlib.ExitStack() as stack:
        for key, value in pairs:
            found[key] = value
            if not isinstance(value, np.ndarray) or value.nbytes < _SMALLEST or _is_mapped(value):
                continue
            if kept + value.nbytes <= IN_MEMORY:
                kept += value.nbytes
                continue
            file = file or _File(stack)
            places[key], found[key] = (value.shape, value.dtype, file.append(value)), None
            del value
            release()
        if file:
            _maps.add(mapped := file.mapped())
            for key, (shape, dtype, offset) in places.items():
                found[key] = np.ndarray(shape, dtype, mapped, offset)
            trim_heap()
    return found


class _File:
    """Writes each array in a thread, while the caller makes the next."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile(prefix="parity-"))  # noqa: SIM115
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        self._writing: Future[None] | None = None

    def append(self, array: np.ndarray) -> int:
        """Returns its offset."""
        self._wait()
        offset = self._file.tell()
        self._writing = self._thread.submit(self._write, array)
        return offset

    def mapped(self) -> mmap.mmap:
        self._wait()
        self._file.flush()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def _write(self, array: np.ndarray) -> None:
        self._file.write(np.ravel(array).view(np.uint8).data)
        self._file.write(bytes(-array.nbytes % 64))

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()


def worth_freeing(sizes: Mapping[K, int]) -> list[K]:
    """The large arrays of a large group. Sizes are in bytes."""
    small = sum(sizes.values()) <= IN_MEMORY
    return [] if small else [key for key, size in sizes.items() if size >= _SMALLEST]


def release() -> None:
    """Give back the pages that have been read. The arrays stay valid."""
    for mapped in _maps:
        mapped.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps what frameworks have freed, which comes to several copies of the model."""
    if _maps and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
