"""The large arrays of a job's runs, in files that are named for what they hold.

So what repeats is stored once: replicas, what the reference is given, and its updates where they
are the candidate's. A script's probe uses this too, so it needs only the standard library.
"""

import hashlib
import os
import zlib
from array import array
from collections.abc import Collection, Sequence
from pathlib import Path

from parity.subjects.script.lines import Tensor

SMALLEST = 2**18
"""In bytes. A smaller array stays in its rank's own file."""
_PART, _BLOCK = 2**20, 2**14


class NotKept(Exception):
    """To save disk, a run has left out what turns out to be needed."""


class OnlySummed(NotKept):
    """That is the single entries of a layer's output."""


def names_of(data: memoryview) -> tuple[str, ...]:
    """Of its parts. It is halved, so that 2, 4 or 8 shards of its rows have the same parts."""
    size = len(data)
    while size > _PART and size % 2 == 0:
        size //= 2
    return tuple(_name_of(data[at : at + size]) for at in range(0, len(data), size))


def size_of(name: str) -> int:
    return int(name.partition("-")[0])


class Pool:
    def __init__(self, recording: Path) -> None:
        """It lies beside the folders of all the recordings that share it."""
        self._folder = recording.parent / "pool"

    def put(self, names: Sequence[str], data: memoryview) -> None:
        self._folder.mkdir(exist_ok=True)
        size, draft = len(data) // len(names), self._folder / f"{os.getpid()}.draft"
        for number, name in enumerate(names):
            if not (path := self._folder / name).exists():
                draft.write_bytes(data[number * size : (number + 1) * size])
                draft.rename(path)

    def read_into(self, data: memoryview, line: Tensor) -> None:
        for name in line.parts:
            size = size_of(name)
            try:
                with (self._folder / name).open("rb") as file:
                    file.readinto(data[:size])
            except FileNotFoundError:
                raise NotKept(name) from None
            data = data[size:]

    def is_empty(self) -> bool:
        return not any(self._folder.glob("*"))

    def keep_only(self, names: Collection[str]) -> None:
        """While no run is under way."""
        for each in self._folder.glob("*"):
            if each.name not in names:
                each.unlink()


def _name_of(part: memoryview) -> str:
    """A CRC is several times faster than a hash. One for each block is as sure as is needed: two
    parts that differ in a single block get one name once in 4e9 times, and others far less often.
    """
    sums = array("L", (zlib.crc32(part[at : at + _BLOCK]) for at in range(0, len(part), _BLOCK)))
    return f"{len(part)}-{hashlib.blake2b(sums, digest_size=12).hexdigest()}"
