"""Keeps a large model's arrays in temporary files, so that they are in memory only while in use."""

import contextlib
import ctypes
import gc
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

K = TypeVar("K")
V = TypeVar("V")

IN_MEMORY = 32 * 2**20
"""Bytes of each group of arrays. A small model never reaches the disk."""
_SMALLEST = 2**16
_TRIM_EVERY = 2**27


class MappedFile(mmap.mmap):
    """All of a temporary file, read-only. It keeps the descriptor, so that others can map it."""

    descriptor: int
    address: int

    @classmethod
    def of(cls, descriptor: int) -> "MappedFile":
        """Takes the descriptor over."""
        mapped = cls(descriptor, 0, access=mmap.ACCESS_READ)
        mapped.descriptor, mapped.address = descriptor, _address(mapped)
        weakref.finalize(mapped, os.close, descriptor)
        _maps.add(mapped)
        return mapped


_maps: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


def stored(pairs: Iterable[tuple[K, V]]) -> dict[K, V]:
    """As `dict`, but large arrays are read-only views of one file, which is deleted with them.

    Pass a generator, so that each array can be freed before the next is made.
    """
    with Store[K, V]() as store:
        for key, value in pairs:
            store.add(key, value)
            del value
        return store.all()


class Store(Generic[K, V], contextlib.ExitStack):
    """`stored`, for arrays that come when they will. A thread writes while the next is made."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[K, Any] = {}
        self._places: dict[K, tuple[tuple[int, ...], np.dtype, int]] = {}
        self._kept = self._untrimmed = 0
        self._writing: Future[None] | None = None

    def add(self, key: K, value: V) -> None:
        self._found[key] = value
        if not isinstance(value, np.ndarray) or value.nbytes < _SMALLEST or _is_mapped(value):
            return
        if self._kept + value.nbytes <= IN_MEMORY:
            self._kept += value.nbytes
            return
        if self._writing:
            self._writing.result()
        else:
            self._file = self.enter_context(tempfile.TemporaryFile(prefix="parity-"))  # noqa: SIM115
            self._thread = self.enter_context(ThreadPoolExecutor(1))
        self._places[key], self._found[key] = (value.shape, value.dtype, self._file.tell()), None
        self._writing = self._thread.submit(self._write, value)
        release()
        self._untrimmed += value.nbytes
        if self._untrimmed > _TRIM_EVERY:
            self._untrimmed = 0
            trim_heap()

    def all(self) -> dict[K, V]:
        if self._writing:
            self._writing.result()
            self._file.flush()
            mapped = MappedFile.of(os.dup(self._file.fileno()))
            for key, (shape, dtype, offset) in self._places.items():
                self._found[key] = np.ndarray(shape, dtype, mapped, offset)
            trim_heap()
        return self._found

    def _write(self, array: np.ndarray) -> None:
        self._file.write(np.ravel(array).view(np.uint8).data)
        self._file.write(bytes(-array.nbytes % 64))


class OnDemand(Mapping[K, V]):
    """Makes each value whenever it is asked for, and keeps none."""

    def __init__(self, makers: Mapping[K, Callable[[], V]]) -> None:
        self._makers = makers

    def __getitem__(self, key: K) -> V:
        return self._makers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._makers

    def __iter__(self) -> Iterator[K]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def without(values: Mapping[K, V], keys: Container[K]) -> Mapping[K, V]:
    """It asks for no value, so those that are made on demand stay so."""
    return OnDemand({key: partial(values.__getitem__, key) for key in values if key not in keys})


def place_of(buffer: Any) -> tuple[MappedFile, int] | None:
    """The file that contiguous bytes lie in, if any, and their offset."""
    address = _address(buffer)
    inside = (each for each in _maps if 0 <= address - each.address < len(each))
    return next(((each, address - each.address) for each in inside), None)


def writable(arrays: Mapping[K, np.ndarray]) -> dict[K, np.ndarray]:
    """Copies of those that lie in files. Each takes memory only where it is read or written."""
    copies, private = {}, {}
    for key, array in arrays.items():
        if array.flags.c_contiguous and (place := place_of(array.reshape(-1).view(np.uint8))):
            file, offset = place
            if file not in private:
                private[file] = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_COPY)
            copies[key] = np.ndarray(array.shape, array.dtype, private[file], offset)
            weakref.finalize(copies[key], _drop_pages, private[file], offset, array.nbytes)
    return copies


def _drop_pages(mapped: mmap.mmap, offset: int, size: int) -> None:
    """Only those that no neighbour shares."""
    start, end = offset + -offset % mmap.PAGESIZE, (offset + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        mapped.madvise(mmap.MADV_DONTNEED, start, end - start)


def worth_freeing(sizes: Mapping[K, int]) -> list[K]:
    """The large arrays of a large group. Sizes are in bytes."""
    small = sum(sizes.values()) <= IN_MEMORY
    return [] if small else [key for key, size in sizes.items() if size >= _SMALLEST]


def release() -> None:
    """Give back the pages that have been read. The arrays stay valid."""
    for mapped in _maps:
        mapped.madvise(mmap.MADV_DONTNEED)


def collect() -> None:
    """A model is full of cycles. Only a large one is worth the time that it takes to free them."""
    if _maps:
        gc.collect()


def trim_heap() -> None:
    """glibc keeps what frameworks have freed, which comes to several copies of the model."""
    if _maps and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _is_mapped(array: np.ndarray) -> bool:
    address = array.ctypes.data
    return any(0 <= address - each.address < len(each) for each in _maps)


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data
