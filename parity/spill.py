"""Keeps a large model's arrays in temporary files, so that they are in memory only while in use."""

import contextlib
import ctypes
import mmap
import tempfile
import weakref
from collections.abc import Iterable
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
            file = file or stack.enter_context(tempfile.TemporaryFile(prefix="parity-"))
            places[key], found[key] = (value.shape, value.dtype, file.tell()), None
            file.write(np.ravel(value).view(np.uint8).data)
            file.write(bytes(-value.nbytes % 64))
            del value
            release()
        if file:
            file.flush()
            _maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            for key, (shape, dtype, offset) in places.items():
                found[key] = np.ndarray(shape, dtype, mapped, offset)
            _trim_heap()
    return found


def release() -> None:
    """Give back the pages that have been read. The arrays stay valid."""
    for mapped in _maps:
        mapped.madvise(mmap.MADV_DONTNEED)


def _trim_heap() -> None:
    """glibc keeps what frameworks have freed, which comes to several copies of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
